"""Small calls of every operation, for the tests of how they behave inside PyTorch.

Tests share these shapes, and lengths that Triton treats alike, so that a GPU compiles
each kernel once.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import operation_calls
import torch
from conftest import DEVICE
from operation_calls import FAMILIES, FP32, reference
from torch.utils._pytree import tree_leaves

from kernfit import ops

TOLERANCES = {name: it[FP32] for name, it in operation_calls.TOLERANCES.items()}
LENGTHS = (21, 19, 27)
TRUTH = SimpleNamespace(**{name: reference(name) for name in FAMILIES})


def operation(family):
    return importlib.import_module(f"kernfit.kernels.{family}.op").OPERATION


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).to(DEVICE)


def positive(*shape):
    return torch.rand(shape).to(DEVICE) + 0.1


def offsets(*edges):
    return torch.tensor(edges, dtype=torch.int32, device=DEVICE)


def differentiable(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def leaves(tensors):
    """The same memory, with no history, asking for gradients."""
    return [it.detach().requires_grad_(differentiable(it)) for it in tensors]


def wide(tensor):
    if not differentiable(tensor):
        return tensor.cpu()
    return tensor.to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def flat(results):
    return [it for it in tree_leaves(results) if it is not None]


def weights(results):
    """An upstream gradient for each result: fixed by its shape, and exact in bf16."""
    seeded = torch.Generator().manual_seed(1)
    drawn = [
        torch.randint(-64, 64, (2, *it.shape), generator=seeded) / 32 for it in results
    ]
    return [
        (torch.complex(*parts) if it.is_complex() else parts[0]).to(it)
        for parts, it in zip(drawn, results, strict=True)
    ]


def outcome(function, tensors):
    """The results, then a gradient for each floating input."""
    tensors = leaves(tensors)
    results = flat(function(*tensors))
    inputs = [it for it in tensors if it.requires_grad]
    gradients = torch.autograd.grad(
        results, inputs, weights(results), materialize_grads=True
    )
    return [it.detach() for it in (*results, *gradients)]


def assert_close(found, expected, tolerance):
    for index, (ours, truth) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == truth.shape, index
        error, size = (wide(ours) - wide(truth)).norm(), wide(truth).norm()
        assert error <= tolerance * size, f"tensor {index}: {error / size:.2e}"


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


@dataclass
class Call:
    """`apply(ops, *tensors)` on the tensors that `make(length)` gives."""

    family: str
    apply: Callable
    make: Callable

    def __call__(self, *tensors):
        return self.apply(ops, *tensors)

    def tensors(self, length=LENGTHS[0]):
        torch.manual_seed(length)
        return self.make(length)

    def truth(self, tensors):
        return outcome(lambda *it: self.apply(TRUTH, *it), map(wide, tensors))

    def check(self, function=None, tensors=None, tolerance=None):
        """Compare results and gradients with float64 autograd."""
        tensors = tensors or self.tensors()
        found = outcome(function or self, tensors)
        assert_close(found, self.truth(tensors), tolerance or TOLERANCES[self.family])
        return found


def modes(dtype=torch.float32):
    """A, B and C for two heads."""
    A, B, C = normal(3, 2, 4, dtype=dtype)
    return [0.9 * A / (1 + A.abs()), B.clone(), C.clone()]


def factors():
    """S1s, S2s, U1s and U2s, from 10 features to 6."""
    return [normal(2, 10, 3), normal(2, 3, 6), normal(2, 3, 6), normal(2, 10, 3)]


def tokens(length):
    return [
        positive(1, length, 2, 8),
        positive(1, length, 2, 8),
        normal(1, length, 2, 4),
    ]


CALLS = {
    "mul_sum": Call(
        "mul_sum",
        lambda ops, x0, x1: ops.mul_sum(x0, x1),
        lambda n: [normal(n, 3, 5), normal(n, 3, 1)],
    ),
    "diag_ssm": Call(
        "diag_ssm",
        lambda ops, *tensors: ops.diag_ssm(*tensors),
        lambda n: [normal(1, 2, n), *modes()],
    ),
    "linear_attention": Call(
        "linear_attention", lambda ops, *qkv: ops.linear_attention(*qkv), tokens
    ),
    "solve_tril": Call(
        "solve_tril",
        lambda ops, A: ops.solve_tril(A),
        lambda n: [normal(1, n, 2, 16) / 8],
    ),
    "sketched_linear": Call(
        "sketched_linear",
        lambda ops, *tensors: ops.sketched_linear(*tensors),
        lambda n: [normal(n, 10), *factors(), normal(6)],
    ),
    "gated_delta_rule": Call(
        "gated_delta_rule",
        lambda ops, *tensors: ops.gated_delta_rule(*tensors, l2norm=True),
        lambda n: [*tokens(n), -positive(1, n, 2) / 8, positive(1, n, 2)],
    ),
    "gated_delta_mixer": Call(
        "gated_delta_mixer",
        lambda ops, *tensors: ops.gated_delta_mixer(*tensors, key_heads=1),
        lambda n: [
            *(normal(1, n, *it) for it in ([32], [4, 4], [4], [4])),
            *(normal(*it) for it in ([32, 4], [4], [4], [4])),
        ],
    ),
    "gated_attention": Call(
        "gated_attention",
        lambda ops, *tensors: ops.gated_attention(*tensors),
        lambda n: [*tokens(n), -positive(1, n, 2) / 8],
    ),
    "ssd": Call(
        "ssd",
        lambda ops, C, B, x, dt, A, D: ops.ssd(x, dt, A, B, C, D),
        lambda n: [*tokens(n), positive(1, n, 2), -positive(2) / 8, normal(2)],
    ),
    "ssd_mixer": Call(
        "ssd_mixer",
        lambda ops, *tensors: ops.ssd_mixer(*tensors),
        lambda n: [
            *(normal(1, n, it) for it in (32, 16, 4)),
            *(normal(32, 4) / 2, normal(32), -positive(4)),
            *(positive(4) + 1, normal(4), normal(16)),
        ],
    ),
    "selective_scan": Call(
        "selective_scan",
        lambda ops, x, dt, B, C, A, D: ops.selective_scan(x, dt, A, B, C, D),
        lambda n: [
            *(normal(1, n, 6), positive(1, n, 6), normal(1, n, 4), normal(1, n, 4)),
            *(-positive(6, 4) / 8, normal(6)),
        ],
    ),
    "causal_conv1d": Call(
        "causal_conv1d",
        lambda ops, *tensors: ops.causal_conv1d(*tensors, activation="silu"),
        lambda n: [normal(1, n, 6), normal(6, 4), normal(6)],
    ),
    "gated_rms_norm": Call(
        "gated_rms_norm",
        lambda ops, *tensors: ops.gated_rms_norm(*tensors),
        lambda n: [normal(n, 2, 6), normal(n, 2, 6), normal(6)],
    ),
    "complex modes with states": Call(
        "diag_ssm",
        lambda ops, *tensors: ops.diag_ssm(
            *tensors[:5], initial_state=tensors[5], output_final_state=True
        ),
        lambda n: [
            normal(1, 2, n),
            *modes(torch.complex64),
            normal(2),
            normal(1, 2, 4, dtype=torch.complex64),
        ],
    ),
    "packed normalized attention with states": Call(
        "linear_attention",
        lambda ops, q, k, v, s, z, edges: ops.linear_attention(
            q, k, v, 0.3, (s, z), True, True, edges
        ),
        lambda n: [
            *tokens(n),
            normal(2, 2, 8, 4),
            positive(2, 1, 2, 8),
            offsets(0, 7, n - 2),
        ],
    ),
    "packed inverses": Call(
        "solve_tril",
        lambda ops, A, edges: ops.solve_tril(A, edges),
        lambda n: [normal(1, n, 2, 16) / 8, offsets(0, 7, n - 2)],
    ),
    "transposed rows and a row of bias": Call(
        "sketched_linear",
        lambda ops, *tensors: ops.sketched_linear(*tensors),
        lambda n: [normal(n, 2, 10).transpose(0, 1), *factors(), normal(1, 6)],
    ),
}
