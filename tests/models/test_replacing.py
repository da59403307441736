"""What `accelerate` changes, and what it leaves alone."""

import logging

import pytest
import torch
import transformers
from tiny_models import assert_near, pair, recurrent_layer, stock, tokens

import kernfit

pytestmark = pytest.mark.host
TWO = dict(num_hidden_layers=2)


def classes(model):
    return [type(it) for it in model.modules()]


def mixers(model):
    return [it.mixer for it in model.backbone.layers]


def test_only_that_model_changes_and_restore_undoes_it(caplog):
    other, model = stock("mamba2", **TWO), stock("mamba2", **TWO)
    forward, printed = type(mixers(other)[0]).forward, repr(model)
    parameters = list(model.parameters())
    with caplog.at_level(logging.INFO, "kernfit"):
        assert kernfit.accelerate(model) is model
    assert caplog.messages == ["Mamba2ForCausalLM: accelerated 2 Mamba2Mixer"]
    assert type(mixers(other)[0]).forward is forward
    assert type(mixers(model)[0]).forward is not forward
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert repr(model) == printed
    once = classes(model)
    assert classes(kernfit.accelerate(model)) == once
    assert kernfit.restore(model) is model
    assert classes(model) == classes(other) == classes(kernfit.restore(model))


def test_a_model_without_our_layers_is_an_error():
    with pytest.raises(ValueError, match="^Linear has no layer that kernfit can"):
        kernfit.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is str; expected a torch.nn.Module"):
        kernfit.accelerate("Qwen/Qwen3.5-2B")


@pytest.mark.parametrize(
    "name, changes, reason",
    [
        ("qwen3_5", dict(hidden_act="gelu"), "its activation is gelu"),
        ("qwen3_5", dict(linear_key_head_dim=264), "its key size is 264, above 256"),
        ("mamba2", dict(conv_kernel=9), "its convolution's width is 9, above 8"),
        ("lfm2", dict(conv_L_cache=1), "its convolution's width is 1, below 2"),
    ],
)
def test_a_setting_that_no_kernel_has_is_named(name, changes, reason):
    model = stock(name, **changes)
    before = classes(model)
    with pytest.raises(ValueError, match=rf"left alone 1 \w+ \({reason}\)"):
        kernfit.accelerate(model)
    assert classes(model) == before


@pytest.mark.parametrize(
    "name, reason",
    [
        ("Rwkv", "2 RwkvSelfAttention .kernfit does not serve RWKV's recurrence"),
        ("xLSTM", "2 xLSTMLayer .kernfit does not serve xLSTM's recurrence"),
    ],
)
def test_a_recurrent_layer_that_is_not_served_is_named(name, reason):
    config = getattr(transformers, f"{name}Config")(hidden_size=128, **TWO)
    with torch.device("meta"), pytest.raises(ValueError, match=reason):
        kernfit.accelerate(transformers.AutoModel.from_config(config))


def test_an_unknown_layer_with_a_convolution_is_named():
    with pytest.raises(ValueError, match="container is not known: see `register`"):
        kernfit.accelerate(torch.nn.ModuleDict({"conv1d": torch.nn.Conv1d(1, 1, 2)}))


def test_a_pipeline_stands_for_its_model():
    model = stock("lfm2")
    before = classes(model)
    pipeline = transformers.TextGenerationPipeline.__new__(
        transformers.TextGenerationPipeline
    )
    pipeline.model = model
    assert kernfit.accelerate(pipeline) is pipeline and classes(model) != before
    assert kernfit.restore(pipeline) is pipeline and classes(model) == before


@pytest.mark.parametrize("how", ["instance", "subclass"])
def test_a_layer_that_someone_else_has_changed_is_left_to_them(how, caplog):
    model = stock("mamba2", **TWO)
    layer = mixers(model)[1]
    if how == "instance":
        layer.forward = lambda hidden_states, **_: hidden_states
    else:
        members = {"forward": lambda self, hidden_states, **_: hidden_states}
        layer.__class__ = type("Mamba2Mixer", (type(layer),), members)
    with torch.no_grad():
        wanted = model(tokens(1, 3)).logits
        caplog.clear()
        assert_near(kernfit.accelerate(model)(tokens(1, 3)).logits, wanted)
    assert caplog.records[0].levelname == "WARNING"
    assert caplog.messages[0].endswith(
        "accelerated 1 Mamba2Mixer; "
        "left alone 1 Mamba2Mixer (its forward has been replaced)"
    )


def test_a_class_that_was_patched_is_left_alone(monkeypatch):
    model = stock("lfm2")
    monkeypatch.setattr(type(model.model.layers[0].conv), "forward", lambda self: None)
    with pytest.raises(ValueError, match="its forward has been replaced"):
        kernfit.accelerate(model)


def test_restore_changes_nothing_under_another_librarys_class():
    _, model = pair("mamba2", **TWO)
    layer = mixers(model)[1]
    layer.__class__ = type("Sharded", (type(layer),), {})
    with pytest.raises(ValueError, match="Sharded got another class after"):
        kernfit.restore(model)
    assert recurrent_layer(model) is mixers(model)[0]


def test_a_model_whose_forward_cannot_find_bounds_is_named(caplog):
    model = stock("lfm2")
    model.model.forward = lambda **_: None
    kernfit.accelerate(model)
    assert "left alone 1 Lfm2Model (its forward has been replaced, so" in caplog.text


@torch.no_grad()
def test_a_model_still_records_its_hidden_states():
    models = pair("lfm2")
    wanted, got = (it(tokens(1, 3), output_hidden_states=True) for it in models)
    assert_near(torch.stack(got.hidden_states), torch.stack(wanted.hidden_states))
