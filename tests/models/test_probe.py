"""Code that is not known, as of a later release or of the user, is served if it passes the probe."""

import copy
import importlib
import inspect
import sys
import uuid

import pytest
import torch
import transformers
from conftest import DEVICE
from tiny_models import (
    ARCHITECTURES,
    RELEASE,
    UNFUSED,
    alone,
    assert_near,
    cached,
    config_of,
    positions_of,
    recurrent_layer,
    stock,
    tokens,
)
from tiny_models import called as called

import kernfit
from kernfit import ops
from kernfit.kernels._models import known_code

IDS = tokens(1, 5)


def served(model):
    return {type(it).__name__ for it in model.modules() if "_kernfit_stock" in dir(it)}


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    monkeypatch.setattr(known_code, "_DIGESTS", "")
    known_code.is_known.cache_clear()
    yield
    known_code.is_known.cache_clear()


@pytest.mark.parametrize("name", ARCHITECTURES | UNFUSED)
def test_known_code_runs_no_probe_under_any_version(name, monkeypatch, called):
    model = stock(name)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    assert served(kernfit.accelerate(model)) and not called


@pytest.mark.parametrize("name", ["qwen3_5", "falcon_h1", "nemotron_h", *UNFUSED])
def test_an_unchanged_formula_is_served(name, later_release, monkeypatch, caplog):
    """Wherever the weights are, and under KERNFIT_STRICT. No random number is drawn."""
    monkeypatch.setenv("KERNFIT_STRICT", "1")
    model, before = stock(name).to("meta"), torch.get_rng_state()
    assert served(kernfit.accelerate(model)) and "left alone" not in caplog.text
    assert torch.equal(torch.get_rng_state(), before)


@torch.no_grad()
def test_a_changed_formula_stays_stock(later_release, monkeypatch, caplog):
    model = stock("qwen3_5")
    scope = vars(sys.modules[type(model).__module__])
    rule = scope["torch_chunk_gated_delta_rule"]

    def damped(*arguments, beta, **keywords):
        return rule(*arguments, beta=beta.sqrt(), **keywords)

    monkeypatch.setitem(scope, "torch_chunk_gated_delta_rule", damped)
    wanted = model(IDS).logits
    assert torch.equal(kernfit.accelerate(model)(IDS).logits, wanted)
    assert not served(model) and caplog.records[-1].levelname == "WARNING"
    assert "1 Qwen3_5GatedDeltaNet (its code is not known, and the probe's prefill" in (
        caplog.text
    )


@pytest.mark.parametrize(
    "name, owner, function",
    [
        ("minimax", "MiniMaxLightningAttention", "decay_factors"),
        ("recurrent_gemma", "RecurrentGemmaRglru", "_rnn_scan"),
    ],
)
def test_a_changed_recurrence_stays_stock(
    name, owner, function, later_release, monkeypatch, caplog
):
    model = stock(name)
    cls = getattr(sys.modules[type(model).__module__], owner)
    before = getattr(cls, function)
    monkeypatch.setattr(
        cls, function, lambda *a, **k: [it.sin() for it in before(*a, **k)]
    )
    assert not served(kernfit.accelerate(model))
    assert "the probe's prefill differs" in caplog.text


def test_the_probe_derives_buffers_on_the_layers_device():
    """The stock code of transformers 5.17 names no device."""
    layer = recurrent_layer(kernfit.accelerate(stock("minimax"))).to("meta")
    layer.kernfit_derive_buffers()
    assert {it.device.type for it in layer.buffers()} == {"meta"}


def test_the_probe_reaches_a_layer_behind_experts(later_release):
    model = stock("minimax", layer_types=["full_attention", "linear_attention"])
    assert "MiniMaxLightningAttention" in served(kernfit.accelerate(model))


@pytest.fixture
def remote_code(tmp_path, monkeypatch):
    """LFM2's source as a module of the user's, with these changes."""
    if RELEASE < (5, 22):
        pytest.skip("this release's LFM2 passes no keywords on to its layer")

    def load(*changes):
        text = inspect.getsource(sys.modules[type(stock("lfm2")).__module__])
        text = text.replace("from ...", "from transformers.")
        text = text.replace("from .conf", "from transformers.models.lfm2.conf")
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        name = f"remote_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module(name)
        model = module.Lfm2ForCausalLM(config_of("lfm2"))
        model.load_state_dict(stock("lfm2").state_dict())
        return module.Lfm2ShortConv, module.Lfm2Model, model.to(DEVICE).eval()

    return load


@torch.no_grad()
def assert_packs_and_decodes(model):
    fast = kernfit.accelerate(copy.deepcopy(model))
    assert served(fast) == {"Lfm2ShortConv", "Lfm2Model"}
    got = fast(IDS, position_ids=positions_of([3, 2])).logits
    assert_near(got, alone(model, IDS, [3, 2]))
    got = fast(IDS[:, 4:], **cached(fast(IDS[:, :4], use_cache=True))).logits
    assert_near(got, model(IDS).logits[:, 4:])


def test_remote_code_like_a_known_layer(remote_code):
    layer, backbone, model = remote_code()
    kernfit.register(layer, backbone, like="lfm2")
    assert_packs_and_decodes(model)


def test_a_layer_of_ones_own_on_any_operation(remote_code, caplog):
    changed = "y = C * hidden_states", "y = C.tanh() * hidden_states.cumsum(-1)"
    layer, backbone, model = remote_code(changed)
    kernfit.register(layer, backbone, like="lfm2")
    assert not served(kernfit.accelerate(model)) and "prefill differs" in caplog.text

    def running_sum(v, **keywords):
        one = torch.ones_like(v[..., :1])
        return ops.gated_attention(one, one, v, 0 * one[..., 0], scale=1.0, **keywords)

    def mix(layer, call):
        B, C, x = call.packed(layer.in_proj(call.x)).chunk(3, 2)
        x = call.convolve(layer.conv, B * x, None)
        y = call.scan(running_sum, [x[:, :, None]], lambda: (1, 1, x.shape[2]))
        return call.output(layer.out_proj, C.tanh() * y.flatten(2))

    kernfit.register(layer, backbone, mix=mix)
    assert_packs_and_decodes(model)


def test_a_model_that_drops_the_bounds_on_their_way(remote_code, caplog):
    dropping = (
        "        residual = hidden_states\n",
        "        residual, kwargs = hidden_states, {}\n",
    )
    layer, backbone, model = remote_code(dropping)
    kernfit.register(layer, backbone, like="lfm2")
    assert not served(kernfit.accelerate(model))
    assert "its model does not pass keywords on to it" in caplog.text


def test_a_layer_that_is_not_like_the_named_one(remote_code, caplog):
    layer, backbone, model = remote_code()
    kernfit.register(layer, backbone, like="mamba2")
    assert not served(kernfit.accelerate(model))
    assert "the probe raised AttributeError" in caplog.text


@pytest.mark.parametrize(
    "layer, keywords, message",
    [
        ("Mixer", dict(like="lfm2"), "layer is 'Mixer'; expected a class of module"),
        (torch.nn.Linear, {}, "expected one of like and mix"),
        (torch.nn.Linear, dict(like="llama"), "like is 'llama'; expected one of qwen3"),
        (torch.nn.Linear, dict(mix="lfm2"), "mix is str; expected a function"),
    ],
)
def test_what_cannot_be_registered(layer, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernfit.register(layer, transformers.PreTrainedModel, **keywords)
