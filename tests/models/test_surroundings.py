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
    gradients,
    pair,
    recurrent_layer,
    stock,
    tokens,
)
from tiny_models import called as called

import kernfit

kinds = pytest.mark.parametrize("name", KINDS)
IDS = tokens(1, 6)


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
        tmp_path / "model",
        device_map=places,
        offload_folder=tmp_path / "offloaded",
        use_kernels=False,  # which a GPU would fetch from the Hub
    )
    assert hasattr(recurrent_layer(kernfit.accelerate(fast)), "_hf_hook")
    assert_near(fast(IDS).logits, slow(IDS).logits)
    assert called == ["gated_delta_mixer"]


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


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
def test_torch_func_grad(name):
    (slow, fast), ids = pair(name), tokens(1, 4)

    def loss(weights):
        keywords = {"labels": ids, "use_cache": name == "mamba2"}
        return torch.func.functional_call(fast, weights, ids, keywords).loss

    got = torch.func.grad(loss)(dict(fast.named_parameters()))
    assert_near(got, gradients(slow, slow(ids, labels=ids, use_cache=False).loss), 2e-4)
