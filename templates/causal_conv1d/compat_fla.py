"""`causal_conv1d` with the names and defaults of fla-core 0.6."""

from typing import Any

from torch import Tensor

from .._shared.checks import pass_over, refuse
from .._shared.recurrences import constant, in_one_dtype
from . import op

__all__ = ["causal_conv1d", "causal_conv1d_update"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """On `[B, T, D]`. Returns `(y, state)`. As in FLA, "triton" does not read `seq_idx`."""
    refuse(cp_context=cp_context)
    if backend not in ("triton", "mix", "cuda"):
        raise ValueError(f"backend is {backend!r}; expected 'triton', 'mix' or 'cuda'")
    pass_over(kwargs)
    (inputs, residual), mixed = in_one_dtype(x, residual)
    y, final = op.causal_conv1d(
        inputs,
        weight,  # type: ignore[arg-type]
        bias,
        activation=activation,
        residual=residual,
        initial_state=initial_state,
        output_final_state=bool(output_final_state),
        cu_seqlens=cu_seqlens,
        seq_idx=None if backend == "triton" else kwargs.get("seq_idx"),
    )
    y = y.to(x.dtype) if mixed else y
    return y, None if final is None else final.to(x.dtype)


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One token for each row of `cache`, which moves on in place. Returns `(y, cache)`."""
    if cache.ndim != 3 or x.numel() != cache.shape[0] * cache.shape[1]:
        raise ValueError(
            f"x has shape {list(x.shape)}, and cache {list(cache.shape)}; "
            "expected one token for each row of a cache [N, D, W]"
        )
    shape = cache.shape[0], 1, cache.shape[1]
    (inputs, residual), mixed = in_one_dtype(constant(x), constant(residual))
    y, _ = op.causal_conv1d(
        inputs.reshape(shape),
        constant(weight),
        constant(bias),
        activation=activation,
        residual=None if residual is None else residual.reshape(shape),
        state=constant(cache),
    )
    return (y.to(x.dtype) if mixed else y).view(x.shape), cache
