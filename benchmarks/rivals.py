"""What a user would run in place of kernfit, by operation."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gated_rivals import (
    GATED,
    HAS_CUDA_CONVOLUTION,
    MAMBA,
    cuda_convolution,
    fused_attention,
    plain_norm,
)

Function = Callable[..., Any]
HAS_FLA = importlib.util.find_spec("fla") is not None


def weighted_sum(x0: Tensor, x1: Tensor) -> Tensor:
    return torch.sum(x0 * x1, 1)


def fft_convolution(u: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """The response comes from two tables of powers and cuBLAS, and cuFFT applies it."""
    length = u.shape[-1]
    rate = torch.log(A).unsqueeze(-1)
    fine = torch.exp(rate * torch.arange(64, device=A.device))
    starts = torch.arange(0, length, 64, device=A.device)
    coarse = torch.exp(rate * starts) * (B * C).unsqueeze(-1)
    response = torch.bmm(coarse.transpose(1, 2), fine).real.flatten(1)[:, :length]
    size = 2 ** math.ceil(math.log2(2 * length))
    product = torch.fft.rfft(response, size) * torch.fft.rfft(u.float(), size)
    return torch.fft.irfft(product, size)[..., :length].to(u.dtype)


def two_products(
    x: Tensor, S1s: Tensor, S2s: Tensor, U1s: Tensor, U2s: Tensor, bias: Tensor
) -> Tensor:
    into = torch.cat([*S1s, *U2s], 1)
    out_of = torch.cat([*U1s, *S2s], 0)
    return torch.addmm(bias, x @ into, out_of, alpha=1 / (2 * len(S1s)))


def block_products(q: Tensor, k: Tensor, v: Tensor, chunk_size: int) -> Tensor:
    """Attention under the block mask: the state of every block, and a running sum."""
    q, k, v = (it.transpose(1, 2).unflatten(2, (-1, chunk_size)) for it in (q, k, v))
    states = (k.mT @ v).cumsum(2)
    return (q @ states * q.shape[-1] ** -0.5).flatten(2, 3).transpose(1, 2)


def fla_attention(name: str, *inputs: Tensor, **options: Any) -> Any:
    from fla.ops import linear_attn

    return getattr(linear_attn, name)(*inputs, **{"normalize": False, **options})[0]


def fla_inverse(A: Tensor, **options: Any) -> Any:
    from fla.ops.utils.solve_tril import solve_tril

    return solve_tril(A, **options)


def rivals(operation: str, options: dict[str, Any]) -> dict[str, Function]:
    def both(
        name: str, function: Function, mode: str | None = None
    ) -> dict[str, Function]:
        compiled = torch.compile(function, dynamic=False, mode=mode)
        return {name: function, f"{name}, compiled": compiled}

    if operation == "mul_sum":
        return both("PyTorch", weighted_sum, "max-autotune-no-cudagraphs")
    if operation == "diag_ssm":
        return both("FFT", fft_convolution)
    if operation == "sketched_linear":
        return both("cuBLAS", two_products)
    if options.get("mask") == "block":
        return both("cuBLAS", partial(block_products, chunk_size=options["chunk_size"]))
    if operation in MAMBA:
        return {"mamba-ssm": partial(MAMBA[operation], **options)}
    found = {}
    if operation == "gated_rms_norm":
        found = both("PyTorch", plain_norm)
    if operation == "causal_conv1d" and HAS_CUDA_CONVOLUTION:
        found = {"causal-conv1d": partial(cuda_convolution, **options)}
    if not HAS_FLA:
        return found
    if operation == "gated_attention":
        found = {"FLA fused_chunk": fused_attention}
    if operation in GATED:
        return found | {"FLA": partial(GATED[operation], **options)}
    if operation == "solve_tril":
        modes = ("ieee", "bf16x3", "tf32")
        return {
            f"FLA {it}": partial(fla_inverse, dot_precision=it, **options)
            for it in modes
        }
    return {
        f"FLA {it}": partial(fla_attention, f"{it}_linear_attn", **options)
        for it in ("chunk", "fused_chunk")
    }
