"""Small calls of each operation through `kernfit.ops`, and their float64 truth."""

import contextlib
import warnings
from unittest.mock import patch

import torch
from conftest import DEVICE, GPU

from kernfit import ops
from kernfit.family.loading import BUILT_IN
from kernfit.harness.sampling import (
    leaves,
    mapped,
    reference_of,
    relative_error,
    widened,
)
from kernfit.kernels._shared.launch import launcher

FP32, FP16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
NAN = float("nan")

# The promised errors, kept apart from the families' own so that neither drifts alone.
TOLERANCES = {
    "mul_sum": {FP32: 1e-5, FP16: 1e-3, BF16: 4e-3},
    "diag_ssm": {FP32: 1e-4, FP16: 1e-3, BF16: 1e-2},
    "linear_attention": {FP32: 1e-4, FP16: 1e-3, BF16: 1e-2},
    "solve_tril": {FP32: 1e-5, FP16: 1e-3, BF16: 4e-3},
    "sketched_linear": {FP32: 2e-5, FP16: 1e-3, BF16: 1e-2},
    "gated_delta_rule": {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2},
    "gated_delta_mixer": {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2},
    "gated_attention": {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2},
    "ssd": {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2},
    "ssd_mixer": {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2},
    "selective_scan": {FP32: 1e-4, FP16: 2e-3, BF16: 1e-2},
    "causal_conv1d": {FP32: 1e-5, FP16: 1e-3, BF16: 4e-3},
    "gated_rms_norm": {FP32: 1e-5, FP16: 1e-3, BF16: 4e-3},
}
FAMILIES = list(TOLERANCES)
GATED = FAMILIES[5:]  # their gradients are allowed twice the error
CHUNKED = GATED[:5]  # their states are no more exact than their inputs
PACKED = ["linear_attention", "solve_tril", *GATED[:7]]
SIZES = {
    "mul_sum": dict(B=2, terms=3, rows=5, cols=7),
    "diag_ssm": dict(B=2, H=2, L=37, N=5),
    "linear_attention": dict(B=2, T=37, H=2, K=6, V=10),
    "solve_tril": dict(B=2, T=21, H=2, BT=16),
    "sketched_linear": dict(B=5, inputs=20, outputs=24, terms=2, rank=6),
    "gated_delta_rule": dict(B=2, T=21, H=1, K=22, V=10),
    "gated_delta_mixer": dict(B=2, T=21, H=1, K=22, V=10),
    "gated_attention": dict(B=2, T=21, H=1, K=22, V=10),
    "ssd": dict(B=2, T=21, H=1, K=22, V=10),
    "ssd_mixer": dict(B=2, T=21, H=1, K=22, V=10),
    "selective_scan": dict(B=2, T=21, D=10, N=5),
    "causal_conv1d": dict(B=2, T=21, D=10),
    "gated_rms_norm": dict(B=2, T=5, D=10),
}
LENGTH = {
    "mul_sum": "B",
    "diag_ssm": "L",
    "linear_attention": "T",
    "solve_tril": "T",
    "sketched_linear": "B",
    **dict.fromkeys(GATED, "T"),
}


def fewer_on_a_gpu(items, count=1):
    """There each is another compilation."""
    return list(items)[: count if GPU else None]


def randn(*shape, dtype=FP32):
    """The same numbers on every device."""
    wide = dtype if dtype.is_complex else FP32
    return torch.randn(shape, dtype=wide).to(DEVICE, dtype)


def full(shape, value, dtype=FP32):
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


def offsets(*edges, dtype=torch.int32):
    return torch.tensor(edges, dtype=dtype, device=DEVICE)


def _mul_sum(dtype, B, terms, rows, cols):
    x0 = randn(B, terms, rows, cols, dtype=dtype)
    return dict(x0=x0, x1=randn(B, terms, rows, 1, dtype=dtype), dim=1)


def _diag_ssm(dtype, B, H, L, N):
    return dict(
        u=randn(B, H, L, dtype=dtype),
        A=randn(H, N).tanh(),
        B=randn(H, N),
        C=randn(H, N),
        D=randn(H),
        initial_state=randn(B, H, N),
        output_final_state=True,
    )


def _linear_attention(dtype, B, T, H, K, V):
    return dict(
        q=randn(B, T, H, K, dtype=dtype),
        k=randn(B, T, H, K, dtype=dtype),
        v=randn(B, T, H, V, dtype=dtype),
        initial_state=randn(B, H, K, V),
        output_final_state=True,
    )


def _solve_tril(dtype, B, T, H, BT):
    return dict(A=randn(B, T, H, BT, dtype=dtype) / 8, output_dtype=None)


def _sketched_linear(dtype, B, inputs, outputs, terms, rank):
    return dict(
        x=randn(B, inputs, dtype=dtype),
        S1s=randn(terms, inputs, rank, dtype=dtype) / 4,
        S2s=randn(terms, rank, outputs, dtype=dtype) / 4,
        U1s=randn(terms, rank, outputs, dtype=dtype) / 4,
        U2s=randn(terms, inputs, rank, dtype=dtype) / 4,
        bias=randn(outputs, dtype=dtype),
    )


def _gated_delta_rule(dtype, B, T, H, K, V):
    return dict(
        q=randn(B, T, H, K, dtype=dtype),
        k=randn(B, T, H, K, dtype=dtype),
        v=randn(B, T, 2 * H, V, dtype=dtype),
        g=-randn(B, T, 2 * H).abs() / 8,
        beta=randn(B, T, 2 * H, dtype=dtype).sigmoid(),
        initial_state=randn(B, 2 * H, K, V),
        output_final_state=True,
        l2norm=True,
    )


def _gated_delta_mixer(dtype, B, T, H, K, V):
    D = 2 * H * (K + V)
    return dict(
        qkv=randn(B, T, D, dtype=dtype),
        z=randn(B, T, 2 * H, V, dtype=dtype),
        a=randn(B, T, 2 * H, dtype=dtype),
        b=randn(B, T, 2 * H, dtype=dtype),
        conv_weight=randn(D, 4, dtype=dtype) / 2,
        A_log=randn(2 * H) - 2,
        dt_bias=randn(2 * H),
        norm_weight=randn(V, dtype=dtype),
        key_heads=max(H, 1),
    )


def _gated_attention(dtype, B, T, H, K, V):
    arguments = _gated_delta_rule(dtype, B, T, H, K, V)
    del arguments["beta"], arguments["l2norm"]
    return arguments | {"g": -randn(B, T, 2 * H, K).abs() / 8}


def _ssd(dtype, B, T, H, K, V):
    return dict(
        x=randn(B, T, 2 * H, V, dtype=dtype),
        dt=randn(B, T, 2 * H, dtype=dtype),
        A=-randn(2 * H).abs() / 4,
        B=randn(B, T, H, K, dtype=dtype),
        C=randn(B, T, H, K, dtype=dtype),
        D=randn(2 * H),
        z=randn(B, T, 2 * H, V, dtype=dtype),
        dt_bias=randn(2 * H),
        initial_state=randn(B, 2 * H, K, V),
        output_final_state=True,
        dt_softplus=True,
    )


def _ssd_mixer(dtype, B, T, H, K, V):
    D = 2 * H * (K + V)
    return dict(
        xBC=randn(B, T, D, dtype=dtype),
        z=randn(B, T, 2 * H * V, dtype=dtype),
        dt=randn(B, T, 2 * H, dtype=dtype),
        conv_weight=randn(D, 4, dtype=dtype) / 2,
        conv_bias=randn(D, dtype=dtype),
        A=-randn(2 * H).abs() / 4,
        D=randn(2 * H).abs() + 1,
        dt_bias=randn(2 * H),
        norm_weight=randn(2 * H * V, dtype=dtype),
        groups=max(H, 1),
    )


def _selective_scan(dtype, B, T, D, N):
    return dict(
        x=randn(B, T, D, dtype=dtype),
        dt=randn(B, T, D, dtype=dtype),
        A=-randn(D, N).abs() / 4,
        B=randn(B, T, N, dtype=dtype),
        C=randn(B, T, N, dtype=dtype),
        D=randn(D),
        z=randn(B, T, D, dtype=dtype),
        dt_bias=randn(D),
        initial_state=randn(B, D, N),
        output_final_state=True,
        dt_softplus=True,
    )


def _causal_conv1d(dtype, B, T, D):
    return dict(
        x=randn(B, T, D, dtype=dtype),
        weight=randn(D, 4, dtype=dtype),
        bias=randn(D, dtype=dtype),
        residual=randn(B, T, D, dtype=dtype),
        initial_state=randn(B, D, 5, dtype=dtype),
        output_final_state=True,
        activation="silu",
    )


def _gated_rms_norm(dtype, B, T, D):
    x, z = randn(B, T, D, dtype=dtype), randn(B, T, D, dtype=dtype)
    return dict(x=x, z=z, weight=randn(D, dtype=dtype), bias=randn(D, dtype=dtype))


def call(family, dtype=FP32, **sizes):
    """Keyword arguments with every optional tensor but `cu_seqlens`."""
    torch.manual_seed(0)
    return globals()[f"_{family}"](dtype, **SIZES[family] | sizes)


def packed_call(family, *edges, T=48):
    arguments = call(family, B=1, T=T) | {"cu_seqlens": offsets(*edges)}
    if state := "initial_state" in arguments and arguments["initial_state"].shape:
        arguments["initial_state"] = randn(len(edges) - 1, *state[1:])
    return arguments


def tensor_names(arguments):
    return [name for name, it in arguments.items() if isinstance(it, torch.Tensor)]


def token_names(arguments):
    """Of the inputs that have a row for each token."""
    names = set(tensor_names(arguments)) - {"initial_state"}
    return sorted(it for it in names if arguments[it].ndim > 2)


def forget(monkeypatch, dispatcher):
    """For one test, which then has its calls planned, and leaves no decision behind."""
    for memory in ("cache", "shortcuts", "repeats"):
        monkeypatch.setattr(dispatcher, memory, {})


def reference(family):
    return reference_of(BUILT_IN / family).reference


@contextlib.contextmanager
def poisoned_allocations():
    """In this mode torch fills what it allocates with NaN, but not by the launcher's way."""

    def slowly(shape, _, dtype):
        return torch.empty(shape, dtype=dtype, device="cuda")

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(), patch.object(launcher, "empty_on_gpu", slowly):
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def random_upstream(result):
    """Numbers that every dtype holds exactly."""
    seeded = torch.Generator().manual_seed(result.numel())
    values = torch.randint(-64, 65, result.shape, generator=seeded) / 32
    return values.to(result.device, result.dtype)


def evaluate(function, arguments, gradients=False, upstream=random_upstream):
    """The results as `out...`, and the gradient of each floating `x` as `d_x`."""
    if not gradients:
        return dict(leaves(function(**arguments), "out"))
    arguments = mapped(torch.Tensor.detach, arguments)
    inputs = {
        f"d_{name}": it.requires_grad_()
        for name, it in leaves(arguments)
        if it.is_floating_point() or it.is_complex()
    }
    results = dict(leaves(function(**arguments), "out"))
    live = [it for it in results.values() if it.requires_grad]
    found = [torch.zeros_like(it) for it in inputs.values()]
    if live:
        given = [upstream(it) for it in live]
        found = torch.autograd.grad(
            live, list(inputs.values()), given, materialize_grads=True
        )
    return mapped(torch.Tensor.detach, results | dict(zip(inputs, found, strict=True)))


def run(family, arguments, gradients=False, upstream=random_upstream):
    with poisoned_allocations():
        return evaluate(getattr(ops, family), arguments, gradients, upstream)


def truth(family, arguments, gradients=False, upstream=random_upstream):
    return evaluate(reference(family), mapped(widened, arguments), gradients, upstream)


def assert_within(family, found, expected):
    """A gradient is no more exact than the first result, which it comes through."""
    assert found.keys() == expected.keys()
    table, first = TOLERANCES[family], next(iter(found.values()))
    for name, it in found.items():
        allowed = table[it.dtype.to_real()]
        if name.startswith("d_") or family in CHUNKED:
            allowed = max(allowed, table[first.dtype])
        if name.startswith("d_") and family in GATED:
            allowed *= 2
        assert it.shape == expected[name].shape, name
        assert relative_error(it, expected[name]) <= allowed, name


def assert_right(family, arguments, gradients=False, upstream=random_upstream):
    found = run(family, arguments, gradients, upstream)
    assert_within(family, found, truth(family, arguments, gradients, upstream))
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, it in found.items():
        assert torch.equal(it, expected[name]), name


def among_nans(tensor, step=1, margin=3, shift=0):
    """The same values in a view, with NaN after each row and between its steps."""
    *leading, width = tensor.shape
    shape = (*leading, width * step + margin)
    filler = NAN if tensor.is_floating_point() or tensor.is_complex() else -1
    storage = full((torch.Size(shape).numel() + shift,), filler, tensor.dtype)
    return storage[shift:].view(shape)[..., : width * step : step].copy_(tensor)
