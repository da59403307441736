"""Every form in which the operations take their arguments."""

import pytest
import torch
from conftest import GPU
from operation_calls import (
    BF16,
    DTYPES,
    FAMILIES,
    FP16,
    FP32,
    assert_right,
    call,
    fewer_on_a_gpu,
    packed_call,
    randn,
    tensor_names,
)
from seeding import seeded as seeded

from kernfit import ops

C64 = torch.complex64
BACKWARD_TOO = not GPU  # where it costs no compilation


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_dtypes_of_results(family, dtype):
    first, *states = assert_right(family, call(family, dtype)).values()
    assert first.dtype == dtype and first.is_contiguous()
    kept = dtype if family == "causal_conv1d" else FP32  # its state is a copy of inputs
    assert all(it.dtype == kept for it in states)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lazy_negation_after_a_plain_tensor(family):
    arguments = call(family)
    assert_right(family, arguments)
    for name in tensor_names(arguments):
        arguments[name] = torch._neg_view(arguments[name])
    assert_right(family, arguments)
    assert_right(family, arguments, gradients=True)


@pytest.mark.parametrize("dim", fewer_on_a_gpu([1, -1, 0, 2, 3, 4, 5, -6], 2))
def test_mul_sum_in_six_dimensions(dim):
    x0, x1 = randn(2, 1, 3, 2, 1, 5), randn(3, 1, 2, 4, 5)
    assert_right("mul_sum", dict(x0=x0, x1=x1, dim=dim), BACKWARD_TOO)


@pytest.mark.parametrize(
    "ndim, dim", fewer_on_a_gpu((n, dim) for n in range(1, 6) for dim in range(n))
)
def test_mul_sum_along_every_dimension(ndim, dim):
    shape = (3, 2, 4, 2, 5)[:ndim]
    x0, x1 = randn(*shape), randn(*shape[::-1]).permute(*reversed(range(ndim)))
    assert_right("mul_sum", dict(x0=x0, x1=x1, dim=dim), BACKWARD_TOO)


@pytest.mark.parametrize(
    "first, second",
    fewer_on_a_gpu([(FP16, BF16), (BF16, FP32), (FP32, FP16), (BF16, BF16)]),
    ids=str,
)
@pytest.mark.parametrize(
    "shapes", [((3, 4), (3, 4)), ((3, 4), ()), ((), (3, 4)), ((), ())], ids=str
)
def test_mul_sum_promotes_as_torch_does(first, second, shapes):
    x0, x1 = randn(*shapes[0], dtype=first), randn(*shapes[1], dtype=second)
    y = assert_right("mul_sum", dict(x0=x0, x1=x1, dim=0))["out"]
    assert y.dtype == (x0 * x1).dtype


@pytest.mark.parametrize("u_shape", [(2, 37), (37,)], ids=str)
def test_diag_ssm_without_a_batch(u_shape):
    arguments = call("diag_ssm") | dict(u=randn(*u_shape), initial_state=randn(2, 5))
    found = assert_right("diag_ssm", arguments, BACKWARD_TOO)
    assert (found["out[0]"].shape, found["out[1]"].shape) == ((2, 37), (2, 5))


@pytest.mark.parametrize("names", ["A", "B", "C", "ABC"])
def test_diag_ssm_with_some_coefficients_complex(names):
    arguments = call("diag_ssm")
    for name in names:
        arguments[name] = arguments[name] * torch.exp(1j * randn(2, 5))
    assert assert_right("diag_ssm", arguments, True)["out[1]"].dtype == C64


def test_diag_ssm_with_coefficients_of_mixed_widths():
    arguments = call("diag_ssm")
    assert_right("diag_ssm", arguments | dict(B=arguments["B"].to(BF16)))


def test_diag_ssm_with_a_lazy_conjugate_after_a_plain_tensor():
    arguments = call("diag_ssm")
    for name in ("A", "B", "C", "initial_state"):
        arguments[name] = arguments[name] * torch.exp(1j * randn(5))
    assert_right("diag_ssm", arguments)
    for name in ("A", "C", "initial_state"):
        arguments[name] = arguments[name].conj()
    assert_right("diag_ssm", arguments)
    assert_right("diag_ssm", arguments, gradients=True)


def test_diag_ssm_decodes_a_step_at_a_time():
    arguments = call("diag_ssm")
    whole, _ = ops.diag_ssm(**arguments)
    for t, u in enumerate(arguments.pop("u")[..., :3].split(1, -1)):
        y, arguments["initial_state"] = ops.diag_ssm(u.contiguous(), **arguments)
        torch.testing.assert_close(y[..., 0], whole[..., t], rtol=1e-4, atol=1e-4)


def test_attention_returns_no_state_unless_asked():
    arguments = call("linear_attention") | {"output_final_state": False}
    o, state = ops.linear_attention(**arguments)
    assert o.shape == arguments["v"].shape and state is None


@pytest.mark.parametrize("scale", [0, 1, -0.5])
def test_attention_scales(scale):
    assert_right("linear_attention", call("linear_attention") | {"scale": scale}, True)


@pytest.mark.parametrize("form", [tuple, list, lambda pair: pair[0]])
def test_normalized_attention_takes_a_pair_or_a_state_alone(form):
    arguments = call("linear_attention") | {"normalize": True}
    pair = arguments["initial_state"], randn(2, 1, 2, 6).abs()
    arguments |= dict(q=arguments["q"].abs(), k=arguments["k"].abs())
    found = assert_right("linear_attention", arguments | {"initial_state": form(pair)})
    assert found["out[1][1]"].shape == (2, 1, 2, 6)


def test_attention_on_slices_of_one_projection():
    q, k, v = randn(2, 37, 3, 2, 6).unbind(2)
    assert_right("linear_attention", dict(q=q, k=k, v=v), BACKWARD_TOO)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [96, 256, 512])
def test_attention_head_sizes(size, dtype):
    arguments = call("linear_attention", dtype, B=1, T=70, H=1, K=size, V=size)
    gradients = dtype == BF16 if GPU else size < 512 or dtype == BF16
    assert_right("linear_attention", arguments, gradients)


@pytest.mark.parametrize("family", ["linear_attention", "solve_tril"])
def test_offsets_in_int64_and_in_a_strided_view(family):
    arguments = packed_call(family, 0, 5, 48)
    wide = arguments["cu_seqlens"].long().repeat_interleave(2)[::2]
    assert_right(family, arguments | {"cu_seqlens": wide})


def test_solve_tril_returns_fp32_by_default_and_ignores_chunk_indices():
    A = call("solve_tril", BF16)["A"]
    found = assert_right("solve_tril", dict(A=A, chunk_indices=randn(3, 2).long()))
    assert found["out"].dtype == FP32


def test_solve_tril_ignores_the_diagonal_and_what_lies_above():
    arguments = call("solve_tril")
    clean = assert_right("solve_tril", arguments, gradients=True)["out"]
    for t in range(21):
        arguments["A"][:, t, :, t % 16 :] = float("nan")
    assert torch.equal(ops.solve_tril(**arguments), clean)


@pytest.mark.parametrize("bias", [None, (1, 24)], ids=str)
def test_sketched_linear_biases(bias):
    arguments = call("sketched_linear") | {"bias": bias and randn(*bias)}
    assert_right("sketched_linear", arguments, gradients=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: randn(20),
        lambda: randn(2, 3, 20),
        lambda: randn(3, 2, 20).transpose(0, 1),
        lambda: randn(2, 5, 1, 20)[:, :3],
        lambda: randn(2, 0, 20),
    ],
    ids=["none", "two", "transposed", "sliced", "empty"],
)
def test_sketched_linear_leading_dimensions(make):
    for _ in range(2):  # a copy is as much needed when the decision is cached
        arguments = call("sketched_linear") | {"x": make()}
        assert_right("sketched_linear", arguments)
    assert_right("sketched_linear", arguments, BACKWARD_TOO)
