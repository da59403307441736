"""Mamba-1's scan: known values, segments, and mamba-ssm's names for it."""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from operation_calls import (
    BF16,
    FP32,
    NAN,
    assert_right,
    assert_within,
    call,
    evaluate,
    full,
    offsets,
    packed_call,
    randn,
    reference,
    truth,
)
from pipelining import PACKAGE, on_sms

from kernfit import ops
from kernfit.compat import mamba
from kernfit.harness.sampling import mapped, relative_error, widened

SCAN = "selective_scan"


def test_each_number_has_its_own_decay():
    """They halve and quarter, and gain 2 and 6."""
    one, A = full((1, 3, 1), 1), -randn(1, 2).new_tensor([[1, 2]]) * math.log(2) / 2
    B, C = (one * one.new_tensor(it) for it in ([1, 3], [1, 10]))
    y, final = ops.selective_scan(one, 2 * one, A, B, C, output_final_state=True)
    assert y.flatten().tolist() == pytest.approx([62, 78, 82.25])
    assert final.flatten().tolist() == pytest.approx([3.5, 7.875])


def test_without_projections_x_is_added_as_it_is():
    one, A = full((1, 3, 1), 1), full((1, 1), -math.log(2) / 4)
    y, _ = ops.selective_scan(one, 4 * one, A, None, None)
    assert y.flatten().tolist() == pytest.approx([1, 1.5, 1.75])
    assert_right(SCAN, call(SCAN, N=1) | dict(B=None, C=None), gradients=True)


def test_steps_keep_their_digits():
    dt = torch.linspace(-60, 60, 480).to(full((), 0).device)[None, None]
    one = full((1, 1, 1), 1)
    y, _ = ops.selective_scan(
        dt * 0 + 1, dt, full((480, 1), -1), one, one, dt_softplus=True
    )
    expected = F.softplus(dt.double(), threshold=100)
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype, N", [(FP32, 16), (BF16, 16), (FP32, 20)], ids=str)
def test_packed_sequences_in_segments(dtype, N):
    """Several spans of checkpoints, an empty sequence, and tokens in none. 20 numbers make two slices."""
    edges = 3, 280, 280, 297
    given = call(SCAN, dtype, B=1, T=300, D=32, N=N)
    given |= dict(cu_seqlens=offsets(*edges), initial_state=randn(3, 32, N))
    given["A"] /= 30
    assert_right(SCAN, given, gradients=True)


@pytest.mark.parametrize("D, N", [(80, 16), (48, 20)])
def test_programs_hand_a_gradient_on(D, N):
    """One SM has room for fewer programs than there are blocks."""
    given = call(SCAN, B=2, T=260, D=D, N=N)
    given["A"] /= 30
    with on_sms(1, SCAN, "clear_tickets"):
        found = evaluate(PACKAGE.function(SCAN), given, gradients=True)
    assert_within(SCAN, found, truth(SCAN, given, gradients=True))


def test_a_nan_stays_in_its_sequence_and_after_its_token():
    given = packed_call(SCAN, 0, 70, 100, T=100)
    clean, _ = ops.selective_scan(**given)
    given["x"][:, 37] = NAN
    y, final = ops.selective_scan(**given)
    assert torch.equal(y[:, :37], clean[:, :37])
    assert torch.equal(y[:, 70:], clean[:, 70:]) and final[0].isnan().all()


def test_a_prefill_and_steps_on_a_pool():
    given, pool = call(SCAN, T=70), full((4, 10, 5), NAN)
    expected, final = reference(SCAN)(**mapped(widened, given))
    pool[[3, 1]] = given.pop("initial_state")

    def part(tokens):
        timed = {it: given[it][:, tokens] for it in "x dt B C z".split()}
        return ops.selective_scan(**given | timed, state=pool, slots=offsets(3, 1))[0]

    y = torch.cat([part(slice(68)), part(slice(68, 69)), part(slice(69, 70))], 1)
    assert relative_error(y, expected) < 1e-5
    assert relative_error(pool[[3, 1]], final) < 1e-5 and pool[[0, 2]].isnan().all()


@pytest.mark.parametrize("rate", [1e-3, 1e-4])
def test_a_long_memory_keeps_fp32s_tolerance(rate):
    given = call(SCAN, B=1, T=16384 if GPU else 512, D=4, N=4)
    given |= dict(A=-rate * (1 + randn(4, 4).abs()), x=given["x"].abs())
    assert_right(SCAN, given | dict(B=given["B"].abs()))


def test_mamba_ssms_scan_has_time_last():
    given = call(SCAN) | dict(B=randn(2, 21, 2, 5), C=randn(2, 21, 2, 5))
    del given["initial_state"]

    def theirs(x, dt, A, B, C, D, z, dt_bias, **_):
        B, C = B.permute(0, 2, 3, 1), C.permute(0, 2, 3, 1)
        y, last = mamba.selective_scan_fn(
            x.mT, dt.mT, A, B, C, D, z.mT, dt_bias, True, True
        )
        return y.mT, last

    expected = evaluate(reference(SCAN), mapped(widened, given), gradients=True)
    assert_within(SCAN, evaluate(theirs, given, gradients=True), expected)


def test_a_projection_that_is_the_same_for_all_tokens_is_refused():
    x, A = randn(1, 4, 3), randn(4, 2)
    with pytest.raises(
        ValueError, match=r"B has shape \[4, 2\]; expected one for each"
    ):
        mamba.selective_scan_fn(x, x, A, A, randn(1, 2, 3))


@pytest.mark.parametrize("normed", [False, True])
def test_mamba_ssms_inner_layer(normed):
    torch.manual_seed(0)
    shapes = dict(xz=(2, 12, 9), conv1d_weight=(6, 1, 4), conv1d_bias=(6,))
    shapes |= dict(x_proj_weight=(11, 6), delta_proj_weight=(6, 3), A=(6, 4), D=(6,))
    shapes |= dict(out_proj_weight=(5, 6), out_proj_bias=(5,), delta_bias=(6,))
    shapes |= dict(B_proj_bias=(4,), C_proj_bias=(4,))
    if normed:
        shapes |= dict(b_rms_weight=(4,), c_rms_weight=(4,), dt_rms_weight=(6,))
    given = {name: randn(*it) / 2 for name, it in shapes.items()}
    given["A"] = -given["A"].abs()

    def plain(xz, A, D, **w):
        x, z = xz.chunk(2, 1)
        x = F.conv1d(F.pad(x, [3, 0]), w["conv1d_weight"], w["conv1d_bias"], groups=6)
        low, B, C = ((x := F.silu(x).mT) @ w["x_proj_weight"].T).split([3, 4, 4], 2)
        parts = dict(dt=low @ w["delta_proj_weight"].T)
        parts |= dict(b=B + w["B_proj_bias"], c=C + w["C_proj_bias"])
        dt, B, C = (
            F.rms_norm(it, it.shape[2:], w[f"{k}_rms_weight"], 1e-6) if normed else it
            for k, it in parts.items()
        )
        gates = dict(z=z.mT, dt_bias=w["delta_bias"], dt_softplus=True)
        y, _ = reference(SCAN)(x, dt, A, B, C, D, **gates)
        return y @ w["out_proj_weight"].T + w["out_proj_bias"]

    expected = evaluate(plain, mapped(widened, given), gradients=True)
    assert_within(SCAN, evaluate(mamba.mamba_inner_fn, given, True), expected)
