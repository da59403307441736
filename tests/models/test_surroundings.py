"""Accelerated models among the tools that users put around them."""

import copy
import io

import accelerate
import peft
import pytest
import torch
import transformers
from conftest import DEVICE
from tiny_models import (
    KINDS,
    assert_near,
    cached,
    gradients,
    pair,
    recurrent_layer,
    stock,
    tokens,
)

import kernfit
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher

kinds = pytest.mark.parametrize("name", KINDS)
IDS = tokens(1, 6)


@pytest.fixture
def called(monkeypatch):
    """The operations that have run."""
    names, call = [], Dispatcher.__call__

    def noting(self, *arguments):
        names.append(self.name)
        return call(self, *arguments)

    monkeypatch.setattr(Dispatcher, "__call__", noting)
    return names


def trained(model):
    return gradients(model, model.train()(IDS, labels=IDS, use_cache=False).loss)


@pytest.mark.parametrize(
    "name, mixer", [("kimi_linear", "gated_delta_mixer"), ("falcon_h1", "ssd_mixer")]
)
def test_training_prefill_and_decoding_are_one_operation_each(name, mixer, called):
    _, fast = pair(name)
    trained(fast)
    fast.eval().generate(IDS, max_new_tokens=2)
    assert called == [mixer, f"{mixer}_backward", mixer, mixer]


@pytest.mark.parametrize("name, reentrant", [("qwen3_5", False), ("mamba2", True)])
def test_gradient_checkpointing(name, reentrant):
    found = []
    for model in pair(name):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.train()(IDS, labels=IDS).loss.backward()
        found.append({key: it.grad for key, it in model.named_parameters()})
    assert_near(found[1], found[0], 2e-4)


@kinds
def test_autocast_is_no_less_exact_than_the_stock_models(name):
    slow, fast = pair(name)
    exact = slow(IDS, use_cache=False).logits

    def error(model):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(IDS, labels=IDS, use_cache=False)
            with torch.no_grad():
                model.generate(IDS, max_new_tokens=2)
        assert all(it.isfinite().all() for it in gradients(model, output.loss).values())
        return (output.logits - exact).norm()

    assert error(fast) < 1.5 * error(slow)


@pytest.mark.parametrize(
    "name, targets",
    [("kimi_linear", "all-linear"), ("mamba2", ["in_proj"]), ("lfm2", "all-linear")],
)
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_lora(name, targets, first):
    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    wanted = trained(adapted(stock(name)))
    if first:
        fast = adapted(kernfit.accelerate(stock(name)))
    else:
        fast = kernfit.accelerate(adapted(stock(name)))
    assert_near(trained(fast), wanted, 2e-4)


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "mamba2", "lfm2"])
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@torch.no_grad()
def test_offloaded_weights(name, first, tmp_path, called):
    model = stock(name)
    wanted = model(IDS).logits
    model = kernfit.accelerate(model) if first else model
    accelerate.disk_offload(model, tmp_path, torch.device(DEVICE))
    model = model if first else kernfit.accelerate(model)
    assert_near(model(IDS).logits, wanted)
    assert called and all(it.is_meta for it in recurrent_layer(model).parameters())
    called.clear()
    assert_near(kernfit.restore(model)(IDS).logits, wanted)
    assert not called


@torch.no_grad()
def test_a_device_map_leaves_the_mixer_in_use(tmp_path, called):
    slow = stock("qwen3_5")
    slow.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "lm_head"], DEVICE)
    places |= {f"model.{it}": "disk" for it in ("layers.1", "norm", "rotary_emb")}
    fast = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert hasattr(recurrent_layer(kernfit.accelerate(fast)), "_hf_hook")
    assert_near(fast(IDS).logits, slow(IDS).logits)
    assert called == ["gated_delta_mixer"]


@pytest.mark.parametrize(
    "name, part",
    [("qwen3_5", "norm"), ("mamba2", "norm"), ("kimi_linear", "forget_gate")],
)
@torch.no_grad()
def test_a_hook_on_a_part_that_would_be_fused_still_runs(name, part):
    models = pair(name)
    before = models[0](IDS).logits
    for model in models:
        inner = next(
            it
            for key, it in model.named_modules()
            if key.endswith(("attn." + part, "mixer." + part))
        )
        inner.register_forward_hook(lambda module, inputs, output: 3 * output)
    wanted, got = (it(IDS).logits for it in models)
    assert not torch.allclose(wanted, before, atol=1e-2)
    assert_near(got, wanted)


@torch.no_grad()
def test_copies_are_accelerated_and_have_their_own_weights(called):
    slow, fast = pair("mamba2")
    wanted, buffer = slow(IDS).logits, io.BytesIO()
    torch.save(fast, buffer)
    buffer.seek(0)
    copies = copy.deepcopy(fast), torch.load(buffer, weights_only=False)
    recurrent_layer(fast).D.zero_()
    for model in copies:
        assert_near(model(IDS).logits, wanted)
    assert called == ["ssd_mixer"] * 2


def test_what_is_saved_is_what_the_stock_model_saves(tmp_path):
    for name, model in zip("ab", pair("qwen3_next"), strict=True):
        model.save_pretrained(tmp_path / name)
    a, b = ({it.name: it.read_bytes() for it in (tmp_path / n).iterdir()} for n in "ab")
    assert a == b and "model.safetensors" in a


@pytest.mark.parametrize("name", ["kimi_linear", "falcon_h1", "lfm2"])
def test_a_layer_compiles_whole(name):
    slow, fast = pair(name)
    x, layer = torch.randn(1, 5, 32, device=DEVICE), recurrent_layer(fast)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    offsets = torch.tensor([0, 2, 5], device=DEVICE)
    wanted, got = (it(x, cu_seq_lens_q=offsets).sin().sum() for it in (layer, compiled))
    assert_near(gradients(layer, got), gradients(layer, wanted))

    found = []
    with torch.no_grad():
        for run in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
            cache = transformers.DynamicCache(config=fast.config)
            found.append(torch.cat([run(it, cache) for it in x.split([4, 1], 1)], 1))
    assert_near(found[1], found[0])


@torch.no_grad()
def test_a_model_decodes_compiled_whole():
    slow, fast = pair("mamba2")
    wanted = slow(IDS[:, :1], use_cache=True, **cached(slow(IDS, use_cache=True)))
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    got = compiled(IDS[:, :1], use_cache=True, **cached(fast(IDS, use_cache=True)))
    assert_near(got.logits, wanted.logits)


@pytest.mark.parametrize("name", ["qwen3_next", "kimi_linear", "falcon_h1", "lfm2"])
@torch.no_grad()
def test_a_layer_exports_for_any_batch_and_length(name):
    layer = recurrent_layer(pair(name)[1])
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    example, x = torch.randn(2, 7, 32, device=DEVICE), torch.randn(
        1, 3, 32, device=DEVICE
    )
    program = torch.export.export(layer, (example,), dynamic_shapes=({**dims},))
    assert torch.equal(program.module()(x), layer(x))
