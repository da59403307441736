"""`nn.SKLinear` and `nn.S4D`."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
from conftest import DEVICE, ROOT
from seeding import seeded as seeded
from torch_calls import TRUTH, assert_close, assert_same, normal, weights, wide

from kernfit import ops
from kernfit.kernels.diag_ssm import nn as s4d_module
from kernfit.nn import S4D, SKLinear


def trained(function, layer, x):
    """The result, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    y = function(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], weights([y]))]


def sketched(layer, x):
    return TRUTH.sketched_linear(
        x, layer.S1s, layer.S2s, layer.U1s, layer.U2s, layer.bias
    )


def recurrence(layer, u):
    A = torch.complex(-layer.log_A_real.exp(), layer.A_imag)
    held = (layer.log_dt.exp()[:, None] * A).exp()
    x, ys = 0, []
    for token in u.unbind(-1):
        x = held * x + (held - 1) / A * token[..., None]
        ys.append(
            2 * (torch.view_as_complex(layer.C) * x).sum(-1).real + layer.D * token
        )
    return torch.stack(ys, -1)


LAYERS = {
    "SKLinear": (lambda: SKLinear(10, 6, 2, 3), (21, 10), sketched, 2e-5),
    "S4D": (lambda: S4D(2), (2, 2, 21), recurrence, 1e-4),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("compiled", [False, True])
def test_values_and_gradients(name, compiled):
    make, shape, truth, tolerance = LAYERS[name]
    layer, x = make().to(DEVICE), normal(*shape)
    double = copy.deepcopy(layer).to("cpu", torch.float64)
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    found = trained(torch.compile(layer, **options) if compiled else layer, layer, x)
    expected = trained(lambda it: truth(double, it), double, wide(x))
    assert_close(found, expected, tolerance)


@pytest.mark.gpu
def test_s4d_under_inductor():
    layer, u = S4D(2).to(DEVICE), normal(2, 2, 21)
    with torch._inductor.config.patch(compile_threads=1):
        found = trained(torch.compile(layer, fullgraph=True), layer, u)
    assert_close(found, trained(layer, layer, u), 1e-4)


@pytest.mark.host
@pytest.mark.parametrize("name", LAYERS)
def test_made_on_the_meta_device_and_reset(name):
    with torch.device("meta"):
        layer = LAYERS[name][0]()
    layer.to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert_same(layer.state_dict().values(), LAYERS[name][0]().state_dict().values())


@pytest.mark.host
def test_sklinear_starts_as_sketches_of_its_weight():
    W_init = torch.randn(6, 10)
    layer = SKLinear(10, 6, 2, 4, W_init)
    assert [name for name, _ in layer.named_parameters()] == ["S1s", "S2s", "bias"]
    assert [name for name, _ in layer.named_buffers()] == ["U1s", "U2s"]
    for signs in layer.buffers():
        assert signs.unique().tolist() == [-0.5, 0.5]
    torch.testing.assert_close(layer.S1s, W_init.T @ layer.U1s.mT)
    torch.testing.assert_close(layer.S2s, layer.U2s.mT @ W_init.T)


@pytest.mark.host
@pytest.mark.parametrize("bias", [True, False])
def test_from_linear_estimates_the_layer(bias):
    linear = torch.nn.Linear(10, 6, bias, dtype=torch.bfloat16).eval()
    linear.weight.requires_grad_(False)
    layer = SKLinear.from_linear(linear, 4, 1024)
    assert {it.dtype for it in layer.state_dict().values()} == {torch.bfloat16}
    assert not (layer.training or layer.S1s.requires_grad or layer.S2s.requires_grad)
    assert layer.bias.requires_grad if bias else layer.bias is None
    x = torch.randn(50, 10, dtype=torch.float64)
    # The estimate's deviation is about sqrt(features / (2 * terms * rank)), or 0.03.
    assert_close([sketched(layer.double(), x)], [linear.double()(x)], 0.1)


@pytest.mark.parametrize("bias_shape", [(6,), (1, 6)])
def test_a_panther_checkpoint_loads(bias_shape):
    shapes = {"S1s": (2, 10, 3), "S2s": (2, 3, 6), "U1s": (2, 3, 6), "U2s": (2, 10, 3)}
    saved = {f"0.{n}": normal(*it) for n, it in (shapes | {"bias": bias_shape}).items()}
    model, x = torch.nn.Sequential(SKLinear(10, 6, 2, 3, device=DEVICE)), normal(21, 10)
    model.load_state_dict(saved)
    assert saved["0.bias"].shape == bias_shape
    expected = TRUTH.sketched_linear(*map(wide, [x, *saved.values()]))
    assert_close([model(x)], [expected], 2e-5)


@pytest.mark.host
def test_s4d_starts_on_a_line():
    layer = S4D(500, 8)
    A = torch.complex(-layer.log_A_real.exp(), layer.A_imag)
    torch.testing.assert_close(
        A, (-0.5 + 1j * math.pi * torch.arange(4)).expand(500, 4)
    )
    steps = layer.log_dt.exp()
    assert 0.000999 < steps.min() < 0.0012 and 0.08 < steps.max() < 0.1001


@pytest.mark.host
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_s4d_discretizes_tiny_steps_in_fp32(dtype):
    layer = S4D(3).to(dtype).requires_grad_(False)
    layer.log_dt.copy_(torch.tensor([1e-7, 1e-3, 0.02]).log())
    with torch.autocast("cpu", torch.bfloat16):
        A, B, C, D = layer.discretize()
    assert [it.dtype for it in (A, B, C, D)] == [torch.complex64] * 3 + [torch.float32]
    layer.double()
    modes = torch.complex(-layer.log_A_real.exp(), layer.A_imag)
    exponent = layer.log_dt.exp()[:, None] * modes
    for found, expected in ((A, exponent.exp()), (B, exponent.expm1() / modes)):
        torch.testing.assert_close(wide(found), expected, rtol=2e-6, atol=0)


@torch.no_grad()
def test_s4d_steps_agree_with_forward():
    layer, u = S4D(2).to(DEVICE), normal(2, 2, 21)
    whole = layer(u)
    first, state = layer.step(u[..., 0].contiguous())
    second, _ = layer.step(u[..., 1].contiguous(), state)
    assert_close([first, second], whole[..., :2].unbind(-1), 1e-4)

    _, state = layer(u[..., :19].contiguous(), output_final_state=True)
    for t in (19, 20):
        y, state = layer.step(u[..., t].contiguous(), state, layer.discretize())
        assert_close([y], [whole[..., t]], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_committed_variants_serve_s4d(dtype, monkeypatch):
    def explained(u, *args, **options):
        served.append(ops.explain("diag_ssm", u, *args, **options).specialized)
        return u, None

    served = []
    monkeypatch.setattr(s4d_module, "diag_ssm", explained)
    layer = S4D(16, dtype=dtype)
    layer(torch.zeros(2, 16, 256, dtype=dtype))
    layer.step(torch.zeros(2, 16, dtype=dtype))
    assert served == [True, True]


@pytest.mark.host
@pytest.mark.parametrize(
    "call, kind, message",
    [
        (lambda: S4D(4, 7), ValueError, "d_state is 7; expected an even"),
        (lambda: S4D(4.0), TypeError, "d_model is 4.0"),
        (lambda: S4D(4)(torch.ones(2, 9, 4)), ValueError, r"\[batch, d_model, L\]"),
        (lambda: S4D(4).step(torch.ones(2, 4, 1)), ValueError, r"\[batch, d_model\]"),
        (lambda: SKLinear(4, 5, 0, 2), ValueError, "num_terms is 0"),
        (lambda: SKLinear(4, 5, 1, 2, torch.ones(4, 5)), ValueError, r"= \[5, 4\]"),
        (lambda: SKLinear(4, 5, 1, 2, True), TypeError, "W_init is bool"),
        (lambda: SKLinear.from_linear(S4D(1), 1, 2), TypeError, "linear is S4D"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_both_train_under_distributed_data_parallel(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    workers = [
        subprocess.Popen(
            [
                sys.executable,
                ROOT / "tests/support/ddp_worker.py",
                rank,
                DEVICE,
                tmp_path,
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        )
        for rank in "01"
    ]
    try:
        assert [it.wait(300) for it in workers] == [0, 0]
    finally:
        for it in workers:
            it.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert_same(first["state"], second["state"])
    assert_same(first["shared"], second["shared"])
    means = [(a + b) / 2 for a, b in zip(first["own"], second["own"], strict=True)]
    assert_close(first["shared"], means, 1e-6)
    assert not any(map(torch.equal, first["own"], second["own"]))
