"""FLA's layers, accelerated, against themselves on FLA's kernels."""

import copy

import fla.layers
import fla.layers.simple_gla
import fla.models
import pytest
import torch
from conftest import DEVICE, GPU
from fla.models.utils import Cache
from tiny_models import assert_near, gradients, positions_of, tensor, tokens
from tiny_models import called as called
from triton.runtime.autotuner import Autotuner

import kernfit

DELTA = dict(head_dim=16, num_heads=1, num_v_heads=2, expand_v=1, norm_eps=1e-2)
PLAIN = dict(num_heads=2, expand_k=1, expand_v=1, norm_eps=1e-2)
LAYERS = {
    "GatedDeltaNet": DELTA | dict(allow_neg_eigval=True),
    "KimiDeltaAttention": DELTA | dict(safe_gate=True, lower_bound=-3.0),
    "DeltaNet": PLAIN,
    "GatedLinearAttention": PLAIN,
    "SimpleGatedLinearAttention": PLAIN,
    "MultiScaleRetention": PLAIN,
}
TOLERANCE = 4e-3 if GPU else 1e-4  # there FLA multiplies fp32 as TF32


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    run = Autotuner.run

    def with_the_first_config(self, *arguments, **keywords):
        self.configs = self.configs[:1]
        return run(self, *arguments, **keywords)

    for it in (Autotuner, *Autotuner.__subclasses__()):
        monkeypatch.setattr(it, "run", with_the_first_config)


def pair(name, **changes):
    torch.manual_seed(0)
    module = fla.layers.simple_gla if name.startswith("Simple") else fla.layers
    layer = getattr(module, name)(hidden_size=32, layer_idx=0, **LAYERS[name] | changes)
    for key, it in layer.named_parameters():
        it.data.normal_(-1 if key == "A_log" else "norm" in key, 0.3)
    return layer.to(DEVICE).eval(), kernfit.accelerate(copy.deepcopy(layer))


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_prefill_and_decoding(name):
    x, found = torch.randn(1, 5, 32, device=DEVICE), []
    for layer in pair(name):
        cache = Cache()
        parts = x.split([4, 1], 1)
        y = [layer(it, past_key_values=cache, use_cache=True)[0] for it in parts]
        found.append({"y": torch.cat(y, 1), "state": cache[0]["recurrent_state"]})
    assert_near(found[1], found[0], TOLERANCE)


@pytest.mark.parametrize("name", ["GatedDeltaNet", "KimiDeltaAttention"])
def test_the_fused_path_is_the_layer(name):
    slow, fast = pair(name)
    x = torch.randn(1, 6, 32, device=DEVICE)
    offsets = torch.tensor([0, 2, 6], device=DEVICE)
    with torch.no_grad():
        wanted = slow(x, cu_seqlens=offsets)[0]
    fused = fast(x, cu_seqlens=offsets)[0]
    assert_near(fused, wanted, TOLERANCE)
    separate = fast(x, None, Cache(), cu_seqlens=offsets)[0]
    wanted = gradients(fast, separate.sin().sum())
    assert_near(gradients(fast, fused.sin().sum()), wanted, 2e-4)


def test_a_layer_that_we_lack_is_named(caplog):
    kernfit.accelerate(fla.layers.HGRNAttention(hidden_size=8))
    assert "left alone 1 HGRNAttention (fla.layers.hgrn is not known" in caplog.text


def test_a_convolution_with_a_bias_is_ours(called):
    slow, fast = pair("GatedDeltaNet", conv_bias=True)
    x = torch.randn(1, 4, 32, device=DEVICE)
    with torch.no_grad():
        assert_near(fast(x)[0], slow(x)[0], TOLERANCE)
    assert called.count("causal_conv1d") == 3


@torch.no_grad()
def test_a_hook_on_a_convolution_runs():
    slow, fast = pair("GatedDeltaNet")
    x = torch.randn(1, 4, 32, device=DEVICE)
    for layer in (slow, fast):
        layer.v_conv1d.register_forward_hook(lambda _, __, y: (-y[0], y[1]))
    # With a cache, FLA calls its convolutions too.
    assert_near(fast(x)[0], slow(x, None, Cache(), True)[0], TOLERANCE)


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_padding_changes_no_state(name):
    _, fast = pair(name, use_short_conv=True)
    x, cache = torch.randn(2, 6, 32, device=DEVICE), Cache()
    mask = tensor([[1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 0, 1]])
    cuts = [(0, 3), (3, 4), (4, 6)]
    y = [fast(x[:, a:b], mask[:, :b], cache, True)[0] for a, b in cuts]
    wanted = fast(x[mask.bool()].view(2, 4, 32))[0]
    assert_near(torch.cat(y, 1)[mask.bool()].view(2, 4, 32), wanted)
    assert cache.get_seq_length() == 6


@pytest.mark.parametrize("name", ["GatedDeltaNet", "MultiScaleRetention"])
def test_padded_rows_of_packed_sequences_train_as_if_alone(name):
    _, fast = pair(name)
    x, mask = torch.randn(2, 3, 32, device=DEVICE), tensor([[1, 1, 1], [1, 1, 0]])
    got = fast(x, mask, position_ids=tensor([[0, 1, 0], [0, 1, 2]]))[0][mask.bool()]
    parts = x[mask.bool()][None].split([2, 1, 2], 1)
    wanted = torch.cat([fast(it)[0][0] for it in parts])
    assert_near(got, wanted)
    wanted = gradients(fast, wanted.sin().sum())
    assert_near(gradients(fast, got.sin().sum()), wanted, 2e-4)


@torch.no_grad()
def test_a_model_takes_its_sequences_from_positions():
    sizes = dict(hidden_size=32, vocab_size=50, num_hidden_layers=1, **DELTA)
    unfused = dict(fuse_norm=False, fuse_swiglu=False, initializer_range=0.2)
    model = fla.models.GatedDeltaNetModel(
        fla.models.GatedDeltaNetConfig(**sizes, **unfused)
    )
    model, ids = kernfit.accelerate(model.to(DEVICE).eval()), tokens(1, 5)
    got = model(ids, position_ids=positions_of([3, 2]))[0]
    assert_near(got[:, 3:], model(ids[:, 3:])[0])
    model.config.attn = dict(layers=[0], num_heads=1)
    with pytest.raises(ValueError, match="FLA's attention layers would not keep"):
        model(ids.expand(2, -1), position_ids=positions_of([3, 2]))
