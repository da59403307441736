"""Hooks and adapters on a layer's parts, and which operations then run."""

import copy

import peft
import pytest
import torch
from tiny_models import (
    KINDS,
    alone,
    assert_near,
    cached,
    gradients,
    pair,
    positions_of,
    recurrent_layer,
    stock,
    tensor,
    tokens,
)
from tiny_models import called as called

import kernfit
from kernfit.kernels._models import calls

IDS = tokens(1, 6)
MIXERS = [("kimi_linear", "gated_delta_mixer"), ("mamba2", "ssd_mixer")]


def part_of(model, name):
    suffixes = tuple(f"{it}.{name}" for it in ("attn", "mixer", "conv"))
    return next(it for key, it in model.named_modules() if key.endswith(suffixes))


@pytest.mark.parametrize(
    "name, part",
    [("qwen3_5", "norm"), ("mamba2", "norm"), ("kimi_linear", "forget_gate")],
)
@torch.no_grad()
def test_a_hook_on_a_part_that_would_be_fused_still_runs(name, part):
    models = pair(name)
    before = models[0](IDS).logits
    for model in models:
        part_of(model, part).register_forward_hook(lambda _, __, output: 3 * output)
    wanted, got = (it(IDS).logits for it in models)
    assert not torch.allclose(wanted, before, atol=1e-2)
    assert_near(got, wanted)


@torch.no_grad()
def test_a_hook_for_all_modules_sees_the_parts():
    fast, seen = pair("mamba2")[1], []
    register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda module, *_: seen.append(module)):
        fast(IDS)
    assert part_of(fast, "norm") in seen and part_of(fast, "conv1d") in seen


@pytest.mark.parametrize("name", [*KINDS, "olmo_hybrid", "kimi_linear"])
@torch.no_grad()
def test_a_hook_on_the_convolution_runs_in_every_kind_of_call(name):
    (slow, fast), part = pair(name), "conv" if name == "lfm2" else "conv1d"
    for it in part_of(slow, part).parameters():
        it *= -2
    part_of(fast, part).register_forward_hook(lambda _, __, output: -2 * output)
    got = fast(IDS, position_ids=positions_of([4, 2])).logits
    assert_near(got, alone(slow, IDS, [4, 2]))

    cache, mask = cached(fast(IDS[:, :2], use_cache=True)), tensor([[1, 1, 0, 1, 1, 1]])
    fast(IDS[:, 2:5], attention_mask=mask[:, :5], use_cache=True, **cache)
    got = fast(IDS[:, 5:], attention_mask=mask, use_cache=True, **cache).logits
    assert_near(got, slow(IDS[:, [0, 1, 3, 4, 5]]).logits[:, 4:])


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_lora_on_the_convolution_trains(first):
    model = kernfit.accelerate(stock("qwen3_5")) if first else stock("qwen3_5")
    # peft wants a rank that the groups divide.
    rank = part_of(model, "conv1d").groups
    config = peft.LoraConfig(r=rank, target_modules=["conv1d"], init_lora_weights=False)
    model = kernfit.accelerate(peft.get_peft_model(model, config))
    with torch.backends.cudnn.flags(enabled=False):  # which would multiply as TF32
        found = gradients(model, model(IDS, labels=IDS).loss)
        step = {key: 0.01 * it / it.norm() for key, it in found.items()}
        assert len(found) == 2 and all(it.any() for it in found.values())
        losses = []
        with torch.no_grad():
            for factor in (1, -2):
                for key, it in step.items():
                    model.get_parameter(key).add_(factor * it)
                losses.append(model(IDS, labels=IDS).loss)
    slope = sum((found[key] * it).sum() for key, it in step.items())
    assert torch.isclose(losses[0] - losses[1], 2 * slope, rtol=0.02)


@torch.no_grad()
def test_a_hook_on_a_projection_sees_padded_rows_where_they_were():
    (slow, fast), ids = pair("qwen3_5"), tokens(2, 4)
    real = tensor([[0, 1, 1, 1], [1] * 4]).bool()
    factors = tensor([2.0, -1.0])[:, None, None]
    for model in (slow, fast):
        for part in ("in_proj_z", "out_proj"):
            part_of(model, part).register_forward_hook(lambda _, __, y: factors * y)
    wanted, got = (it(ids, attention_mask=real).logits[real] for it in (slow, fast))
    assert_near(got, wanted)


@pytest.mark.parametrize("name, mixer", MIXERS)
def test_training_with_a_cache_and_padding_stays_on_the_mixer(name, mixer, called):
    model = pair(name)[1].train()
    for mask in (None, tensor([[1, 1, 1, 1, 0, 0]])):
        model(IDS, attention_mask=mask, labels=IDS, use_cache=True).loss.backward()
    assert called == [mixer, f"{mixer}_backward"] * 2


class Gathering(dict):
    """As under ZeRO-3: a module's parameters are empty until they are read by name."""

    def __getitem__(self, key):
        found = super().__getitem__(key)
        if hasattr(found, "whole"):
            found.data = found.whole
        return found


@pytest.mark.parametrize("name, mixer", MIXERS)
def test_deepspeeds_hooks_leave_the_mixer_in_use(name, mixer, called):
    def hook(*_):
        pass

    hook.__module__ = "deepspeed.runtime.zero.parameter_offload"
    slow, fast = pair(name)
    for module in recurrent_layer(fast).modules():
        module.register_forward_pre_hook(hook)
        module._parameters = Gathering(module._parameters)
        for it in module.parameters(recurse=False):
            it.whole, it.data = it.data, it.data.new_empty(0)
    assert_near(fast(IDS).logits, slow(IDS).logits)
    assert called == [mixer]


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_weights_on_the_cpu_run_the_stock_layer(name, called, monkeypatch):
    monkeypatch.setattr(calls, "INTERPRETED", False)
    slow, ids = stock(name).cpu(), IDS.cpu()
    fast = kernfit.accelerate(copy.deepcopy(slow))
    wanted, got = (
        it(ids[:, 5:], **cached(it(ids[:, :5], use_cache=True))) for it in (slow, fast)
    )
    assert torch.equal(got.logits, wanted.logits)
    got = fast(ids, position_ids=positions_of([4, 2]).cpu()).logits
    assert_near(got, alone(slow, ids, [4, 2]))
    assert not called
