"""`linear_attention` with the names, defaults and states of fla-core 0.6."""

from typing import Any

import torch
from torch import Tensor

from .._shared.recurrences import in_one_dtype
from .op import linear_attention

__all__ = [
    "chunk_linear_attn",
    "fused_chunk_linear_attn",
    "fused_recurrent_linear_attn",
]

State = Tensor | tuple[Tensor | None, Tensor | None] | None


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Causal attention on `[B, T, H, size]` tensors, normalized unless told not to be.

    Returns `(o, state)`. With `normalize` a state is the pair `(state, z)`.
    """
    state: Any = _completed(initial_state, v) if normalize else initial_state
    alike, mixed = in_one_dtype(q, k, v)  # as from a feature map in fp32
    o, final = linear_attention(
        alike[0],
        alike[1],
        alike[2],
        scale,
        state,
        output_final_state,
        normalize,
        cu_seqlens,
    )
    return o.to(q.dtype) if mixed else o, final


fused_chunk_linear_attn = chunk_linear_attn


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """As `chunk_linear_attn`, but not normalized by default.

    With `reverse` a token sees those after it. `out` receives a copy of `o`.
    """
    attend = _reversed if reverse else chunk_linear_attn
    o, final = attend(
        q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    )
    return (o if out is None else _copied(o, out)), final


def _completed(state: Any, v: Tensor) -> Any:
    """FLA takes None for either half of the pair, and means zeros."""
    if not isinstance(state, tuple) or len(state) != 2 or state[0] is not None:
        return state
    z = state[1]
    if not isinstance(z, Tensor):
        return None if z is None else state
    return z.new_zeros(*z.shape[:1], *z.shape[2:], v.shape[-1]), z


def _reversed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    state: State,
    output_final_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Any]:
    """Attend on flipped copies. Flipping packed tokens flips the sequences' order too."""
    q, k, v = q.flip(1), k.flip(1), v.flip(1)
    if cu_seqlens is not None:
        cu_seqlens, state = q.shape[1] - cu_seqlens.flip(0), _flipped(state)
    o, final = chunk_linear_attn(
        q, k, v, scale, state, output_final_state, normalize, cu_seqlens
    )
    return o.flip(1), final if cu_seqlens is None else _flipped(final)


def _flipped(state: Any) -> Any:
    if isinstance(state, tuple | list):
        return tuple(_flipped(it) for it in state)
    return state.flip(0) if isinstance(state, Tensor) else state


def _copied(o: Tensor, out: Tensor) -> Tensor:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is {type(out).__name__}; expected a tensor or None")
    if (out.shape, out.dtype, out.device) != (o.shape, o.dtype, o.device):
        raise ValueError(
            f"out is {list(out.shape)}, {out.dtype}, on {out.device}; "
            f"expected {list(o.shape)}, {o.dtype}, on {o.device}"
        )
    if torch.is_grad_enabled() and o.requires_grad:
        raise ValueError("out is given with inputs that need gradients; expected None")
    return out.copy_(o)
