"""Hard inputs for KDA, gated attention and Mamba-2's scan, with the right results.

Unless said otherwise there is one head, and q, k and v are the first basis vector.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from operation_calls import (
    BF16,
    FP16,
    FP32,
    assert_right,
    call,
    forget,
    full,
    offsets,
    poisoned_allocations,
    randn,
    reference,
)
from torch_calls import operation

from kernfit import ops
from kernfit.harness.sampling import mapped, widened
from kernfit.kernels._shared.dispatch import dispatcher
from kernfit.kernels._shared.launch import gpu

BY_CHANNEL = ["gated_delta_rule", "gated_attention"]


def basis(T, dtype=FP32):
    x = full((1, T, 1, 32), 0, dtype)
    x[..., 0] = 1
    return x


def near(expected):
    return pytest.approx(expected, rel=2e-5)


def by_channel(family, dtype=FP32, **sizes):
    g = call("gated_attention", dtype, **sizes)["g"]
    return call(family, dtype, **sizes) | {"g": g}


def test_kda_with_a_decay_that_would_overflow_if_it_were_factored():
    x = basis(64)
    o, _ = ops.gated_delta_rule(
        x, x, x, full(x.shape, -6.25), full((1, 64, 1), 0.5), scale=1
    )
    assert o[0, :, 0, 0].tolist() == near([0.5] + [0.50048] * 63)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("channels", [(), (32,)])
@pytest.mark.parametrize("steep", [-3e37, -math.inf])
def test_a_gate_that_resets(steep, channels, dtype):
    x, g = basis(8, dtype), full((1, 8, 1, *channels), 0)
    g[:, 4] = steep
    o, _ = ops.gated_attention(x, x, x, g, scale=1)
    assert o[0, :, 0, 0].tolist() == near([1, 2, 3, 4] * 2)


@pytest.mark.parametrize(
    "gates, dtype",
    [("resets", BF16), ("all steep", BF16), ("all steep", FP16), ("mixed", FP32)],
)
@pytest.mark.parametrize("family", BY_CHANNEL)
def test_the_gradients_of_steep_channels(family, gates, dtype):
    arguments = by_channel(family, dtype, B=1, T=40)
    if gates == "resets":
        arguments["g"][:, ::9, :, ::2] = -math.inf
    elif gates == "all steep":
        arguments["g"] -= 20
    else:
        arguments["g"][:, 1:25, :, :11] -= 150
    assert_right(family, arguments, gradients=True)


@pytest.mark.parametrize("size", [16, 32, 64, 96, 128, 256] if GPU else [256])
@pytest.mark.parametrize("family", [*BY_CHANNEL, "ssd"])
def test_gradients_at_each_head_size(family, size):
    sizes = dict(B=1, T=128 if GPU else 20, K=size, V=size if GPU else 8)
    arguments = (call if family == "ssd" else by_channel)(family, BF16, **sizes)
    assert_right(family, arguments, gradients=True)


@pytest.mark.parametrize("family", [*BY_CHANNEL, "ssd"])
def test_a_long_sequence_is_split_and_forgets_nothing(family):
    arguments = (call if family == "ssd" else by_channel)(
        family, BF16, B=1, T=1030, K=24, V=8
    )
    for name in {"g", "beta", "A"} & arguments.keys():
        arguments[name] = arguments[name] / 300
    assert_right(family, arguments)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["gated_delta_rule", "ssd", "ssd_mixer"])
def test_long_keys_on_a_gpu_with_room_for_whole_chunks(family, packed, monkeypatch):
    if not GPU:
        roomy = gpu.Gpu("interpreter", 8, 227 * 1024)
        monkeypatch.setattr(dispatcher, "gpu_of", lambda _: roomy)
        forget(monkeypatch, operation(family).forward)
        forget(monkeypatch, operation(family).backward.dispatcher)
    T = 1100 if GPU else 70
    arguments = call(family, BF16, B=1, T=T, K=200, V=72 if GPU else 24)
    arguments |= {"cu_seqlens": offsets(3, T - 1)} if packed else {}
    assert_right(family, arguments, gradients=True)


def test_retention_and_the_gradient_of_its_decays():
    arguments = call("gated_attention", B=1) | {"g": offsets(-1, -8) / 16}
    assert_right("gated_attention", arguments, gradients=True)


@pytest.mark.parametrize("idle", [0, 20], ids=["step", "chunks"])
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
def test_the_states_of_packed_sequences(packing, idle):
    x, dt, states = basis(6 + idle), full((1, 6 + idle, 1), 0), full((3, 1, 32, 32), 0)
    dt[:, :6], states[:2, 0, 0, 0] = 1, offsets(8, 16)
    given = dict(cu_seqlens=offsets(0, 3, 6, 6 + idle))
    if packing == "seq_idx":
        given = dict(seq_idx=offsets(0, 0, 0, 1, 1, 1, *[2] * idle)[None], sequences=3)
    y, _ = ops.ssd(x, dt, full((1,), -math.log(2)), x, x, state=states, **given)
    assert y[0, :6, 0, 0].tolist() == near([5, 3.5, 2.75, 9, 5.5, 3.75])
    assert states[:2, 0, 0, 0].tolist() == near([2.75, 3.75])


def test_the_gradient_of_the_initial_state():
    x, state = basis(3), full((1, 1, 32, 32), 1).requires_grad_()
    options = dict(dt_softplus=True, initial_state=state, output_final_state=True)
    _, final = ops.ssd(0 * x, full((1, 3, 1), 0), full((1,), -1), x, x, **options)
    final[0, 0, 0, 0].backward()
    assert state.grad[0, 0, 0, 0].item() == near(0.125)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_the_gradients_of_steps_of_nothing_and_of_those_held_at_a_limit(dtype):
    arguments = call("ssd", dtype, B=1) | dict(
        dt_softplus=False, dt_bias=None, dt_limit=(-0.25, 1)
    )
    arguments["dt"][:, ::3] = 0
    assert_right("ssd", arguments, gradients=True)


def test_more_heads_in_a_group_than_one_program_takes():
    x, dt = randn(1, 9, 18, 4), randn(1, 9, 18).abs()
    B, C = randn(2, 1, 9, 1, 8)
    assert_right(
        "ssd", dict(x=x, dt=dt, A=-randn(18).abs(), B=B, C=C, D=randn(18, 4)), True
    )


def test_the_references_are_the_recurrences():
    kda = mapped(widened, by_channel("gated_delta_rule", T=40)) | {"l2norm": False}
    kda["k"] = F.normalize(kda["k"], dim=-1)
    scan = mapped(widened, call("ssd", T=70))
    (o, last), (y, final) = reference("gated_delta_rule")(**kda), reference("ssd")(
        **scan
    )

    S = kda["initial_state"]
    for t in range(40):
        q, k, v, g = (kda[it][:, t, :, None] for it in "qkvg")
        S = S * g.mT.exp()
        S = S + kda["beta"][:, t, :, None, None] * k.mT * (v - k @ S)
        torch.testing.assert_close(o[:, t], (q @ S)[:, :, 0] / 22**0.5)
    torch.testing.assert_close(last, S)

    S = scan["initial_state"]
    for t in range(70):
        x, B, C, z = (scan[it][:, t, :, None] for it in "xBCz")
        step = F.softplus(scan["dt"][:, t] + scan["dt_bias"])[..., None, None]
        S = S * (scan["A"][:, None, None] * step).exp() + step * B.mT * x
        out = (C @ S + scan["D"][:, None, None] * x) * F.silu(z)
        torch.testing.assert_close(y[:, t], out[:, :, 0])
    torch.testing.assert_close(final, S)


@pytest.mark.parametrize("channels", [(), (32,)])
def test_keys_that_no_value_head_reads_have_no_gradient(channels):
    q, k = (randn(1, 20, 2, 32, dtype=BF16).requires_grad_() for _ in "qk")
    v, g = randn(1, 20, 0, 8, dtype=BF16), randn(1, 20, 0, *channels)
    with poisoned_allocations():
        o, _ = ops.gated_delta_rule(q, k, v, g, v[..., 0], l2norm=True)
        o.sum().backward()
    assert not q.grad.any() and not k.grad.any()
