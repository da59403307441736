"""Faults of arithmetic that kernel libraries are known for, each with its right value."""

import itertools

import pytest
import torch
from conftest import DEVICE, GPU
from operation_calls import (
    BF16,
    FAMILIES,
    FP16,
    FP32,
    SIZES,
    TOLERANCES,
    among_nans,
    assert_right,
    assert_within,
    call,
    fewer_on_a_gpu,
    full,
    offsets,
    randn,
    run,
    truth,
)

from kernfit import ops
from kernfit.harness.sampling import mapped, relative_error


def steps(count):
    return torch.arange(1, count + 1, device=DEVICE, dtype=FP32)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "B, T", [(1, 70), pytest.param(2, 1024, marks=pytest.mark.gpu)]
)
def test_chunk_states_and_the_first_chunk_branch_change_no_result(dtype, B, T):
    torch.manual_seed(0)
    heads_first = randn(3, B, 8, T, 128, dtype={"fp32": FP32, "bf16": BF16}[dtype])
    q, k, v = heads_first.transpose(2, 3)
    arguments = dict(q=q, k=k, v=v, scale=1.0, mask="block", chunk_size=32)
    expected = truth("linear_attention", arguments | {"output_chunk_states": True})
    for states, skips in itertools.product([False, True], repeat=2):
        variant = (
            f"{dtype}_h8_k128_v128_block_chunk_size32{'_chunk_states' * states}"
            f"_head_first{'_skip_first' * skips}"
        )
        with ops.force("linear_attention", variant):
            found = run("linear_attention", arguments | {"output_chunk_states": states})
        names = ["out[0]", "out[2]"][: 1 + states]
        assert_within("linear_attention", found, {it: expected[it] for it in names})


@pytest.mark.parametrize("family", ["diag_ssm", "linear_attention"])
def test_asking_for_the_state_changes_no_result(family):
    for asked in (True, False):
        assert_right(family, call(family) | {"output_final_state": asked})


@pytest.mark.parametrize("family", FAMILIES)
def test_asking_for_gradients_changes_no_result(family):
    plain, differentiated = (run(family, call(family), it) for it in (False, True))
    assert_within(family, plain, {it: differentiated[it].double() for it in plain})


@pytest.mark.parametrize("edges", [None, (3, 3, 70, 590)])
def test_the_gradients_of_k_and_v_from_one_sweep(edges):
    """bf16 with narrow values, on sequences that are cut, and rows that none covers."""
    arguments = call("linear_attention", BF16, B=1, T=600, H=1, K=70, V=40)
    if edges:
        arguments["cu_seqlens"] = offsets(*edges)
        arguments["initial_state"] = randn(3, 1, 70, 40)
    assert_right("linear_attention", arguments, gradients=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "T, K, V, edges",
    [(150, 136, 250, None), (1500, 256, 256, None), (1500, 192, 192, (3, 3, 70, 1490))],
)
def test_wide_heads_in_the_tiling_that_only_hopper_chooses(T, K, V, edges):
    arguments = call("linear_attention", BF16, B=1, T=T, H=2, K=K, V=V)
    arguments["initial_state"] = randn(3 if edges else 1, 2, K, V)
    arguments["cu_seqlens"] = edges and offsets(*edges)
    arguments["output_final_state"] = True
    assert_right("linear_attention", arguments, gradients=True)


def test_sorting_packed_sequences_by_length_loses_none():
    """More than are sorted together, with equal and empty ones, and one that is cut."""
    lengths = [3, 0, 9, 9, 1] * 7 + [520, 0, 9]
    edges = list(itertools.accumulate(lengths, initial=2))
    arguments = call("linear_attention", B=1, T=edges[-1], H=1, K=8, V=8)
    arguments["cu_seqlens"] = offsets(*edges)
    arguments["initial_state"] = randn(len(lengths), 1, 8, 8)
    assert_right("linear_attention", arguments | {"output_final_state": True})


@pytest.mark.parametrize("rows, cols", [(3, 1000), (8, 333), (7, 197), (1, 2056)])
@pytest.mark.parametrize("leading", [(3,), (2, 2)])
def test_mul_sum_finds_its_rows_without_dividing(leading, rows, cols):
    x0, x1 = randn(*leading, 3, rows, cols), randn(*leading, 3, rows, 1)
    assert_right("mul_sum", dict(x0=x0, x1=x1, dim=-3), gradients=True)


def test_diagonal_blocks_are_those_of_the_whole_inverse():
    A = call("solve_tril", B=1, T=32, H=1, BT=32)["A"]
    whole, blocks = ops.solve_tril(A), ops.solve_tril(A, diagonal_blocks=True)
    expected = torch.cat([whole[:, :16, :, :16], whole[:, 16:, :, 16:]], 1)
    assert relative_error(blocks, expected.double()) <= 1e-5


def test_attention_on_sizes_that_are_no_power_of_two():
    q, k, v = (among_nans(full((1, 70, 2, it), 1.0)) for it in (60, 60, 100))
    o, _ = ops.linear_attention(q, k, v, scale=1)
    assert torch.equal(o, (60 * steps(70))[None, :, None, None].expand_as(o))


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_sizes_as_views_into_nans(family):
    assert_right(family, mapped(among_nans, call(family)), gradients=True)


def test_sketched_linear_keeps_its_strides_apart():
    given = call("sketched_linear", B=32, inputs=48, outputs=64, rank=16, terms=2)
    x, S1s, S2s, U1s, U2s, bias = (it.double() for it in given.values())
    expected = (x @ S1s @ U1s + x @ U2s @ S2s).sum(0) / 4 + bias
    assert relative_error(ops.sketched_linear(**given), expected) <= 2e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_no_tensor_is_read_with_the_strides_of_another(family):
    margins = itertools.count(1, 2)
    arguments = mapped(lambda it: among_nans(it, margin=next(margins)), call(family))
    assert_right(family, arguments, gradients=not GPU)


def test_an_inverse_whose_series_is_unstable():
    X = ops.solve_tril(full((1, 64, 1, 64), 0.9))[0, :, 0]
    lag = (steps(64)[:, None] - steps(64)).double()
    expected = torch.where(lag > 0, -0.9 * 0.1 ** (lag - 1), (lag == 0).double())
    assert relative_error(X, expected) <= 1e-5


FINE = 1 + 2**-12  # TF32 and both half dtypes round this to 1


def test_solve_tril_loses_no_mantissa():
    A = full((1, 32, 1, 32), 0.0)
    A[0, 16, 0, 0] = FINE
    assert ops.solve_tril(A)[0, 16, 0, 0].item() == -FINE


@pytest.mark.parametrize("precision", fewer_on_a_gpu(["split", "ieee"]))
@pytest.mark.parametrize("family", ["diag_ssm", "linear_attention", "sketched_linear"])
def test_products_lose_no_mantissa(family, precision):
    arguments = mapped(lambda it: torch.full_like(it, FINE), call(family))
    if family == "diag_ssm":
        arguments["A"].fill_(1)
    assert_right(family, arguments | {"precision": precision})


def test_mul_sum_rounds_once():
    arguments = call("mul_sum")
    arguments["x0"].fill_(FINE), arguments["x1"].fill_(1)
    assert (ops.mul_sum(**arguments) == 3 * FINE).all()
    x = torch.tensor([[256, 1, 1, -256]], dtype=BF16, device=DEVICE)
    assert ops.mul_sum(x, torch.ones_like(x)).item() == 2


def test_attention_sums_beyond_the_range_of_fp16():
    x = full((1, 2048, 1, 16), 8, FP16)
    o, (state, z) = ops.linear_attention(
        x, x, x, scale=1, normalize=True, output_final_state=True
    )
    assert (o == 8).all() and (state == 131072).all() and (z == 16384).all()


def _beyond_fp16(family):
    """A call whose results fit fp16, though a product or a sum on the way does not."""
    arguments = call(family, FP16)

    def fill(**values):
        for name, value in values.items():
            arguments[name].fill_(value)

    if family == "mul_sum":
        fill(x0=512, x1=512)
        arguments["x1"][:, 1], arguments["x1"][:, 2] = -512, 1
    elif family == "diag_ssm":
        fill(u=4096, A=1, B=64, C=2**-16)
    elif family == "linear_attention":
        fill(q=2**-10, k=256, v=256)
    elif family == "sketched_linear":
        fill(x=256, S1s=256, U2s=256, S2s=2**-12, U1s=2**-12)
    elif family == "gated_delta_rule":
        fill(q=512, k=512, v=60000)
    elif family == "gated_delta_mixer":
        fill(qkv=512, conv_weight=512)
    elif family == "gated_attention":
        fill(q=2**-10, k=256, v=256)
    elif family in ("ssd", "selective_scan"):
        fill(C=2**-12, B=256, x=256)
    elif family == "ssd_mixer":
        fill(xBC=512, conv_weight=64, A=-0.5)
    elif family == "causal_conv1d":
        fill(x=512, initial_state=512, weight=512, bias=1)
        arguments["weight"][:, 1::2] = -512
    elif family == "gated_rms_norm":
        fill(x=60000)
    else:
        # X[2, 0] is 256 * 256 - 65504.
        A = arguments["A"].zero_()
        A[:, 1, :, 0], A[:, 2, :, 1], A[:, 2, :, 0] = 256, 256, 65504
    return arguments


@pytest.mark.parametrize("family", FAMILIES)
def test_sums_beyond_the_range_of_fp16(family):
    assert_right(family, _beyond_fp16(family))


@pytest.mark.parametrize("pieces", [[4096], [1000, 1, 2071, 1024]], ids=str)
def test_coefficients_are_not_rounded_to_the_dtype_of_u(pieces):
    A, one, state = full((1, 1), 0.999), full((1, 1), 1.0), full((1, 1), 0.0)
    for length in pieces:
        u = full((1, length), 1, BF16)
        y, state = ops.diag_ssm(
            u, A, one, one, initial_state=state, output_final_state=True
        )
    assert y[0, -1].item() == pytest.approx(983.4, rel=TOLERANCES["diag_ssm"][BF16])
    assert state.item() == pytest.approx(983.4, rel=TOLERANCES["diag_ssm"][FP32])


@pytest.mark.parametrize("family", ["diag_ssm", "linear_attention"])
def test_a_state_is_not_rounded_to_the_dtype_of_the_input(family):
    arguments = call(family, BF16)
    arguments["initial_state"].fill_(FINE)
    arguments["u" if family == "diag_ssm" else "v"].zero_()
    if family == "diag_ssm":
        arguments["A"].fill_(1)
    assert (run(family, arguments)["out[1]"] == FINE).all()


@pytest.mark.parametrize("a", [1, 0, -1])
def test_edge_coefficients(a):
    one, t = full((1, 2048), 1.0), steps(70)
    y = ops.diag_ssm(full((70,), 1.0), a * one, one, one)
    assert torch.equal(y[0], 2048 * {1: t, 0: t**0, -1: t % 2}[a])


def test_gradients_at_edge_coefficients():
    arguments = call("diag_ssm")
    arguments["A"][:, :3] = torch.tensor([1.0, 0.0, -1.0])
    assert_right("diag_ssm", arguments, gradients=True)


def test_mul_sum_of_no_terms_and_of_no_batch():
    x = randn(2, 0, 3, 4)
    y = run("mul_sum", dict(x0=x, x1=x))["out"]
    assert torch.equal(y, full((2, 3, 4), 0.0))
    x = randn(0, 2, 3, 4)
    assert ops.mul_sum(x, x).shape == (0, 3, 4)


EVERY_SIZE = [(it, size) for it in FAMILIES for size in SIZES[it] if size != "BT"]


@pytest.mark.parametrize("family, size", EVERY_SIZE)
def test_size_zero(family, size):
    assert_right(family, call(family, **{size: 0}), not GPU or size == "B")
