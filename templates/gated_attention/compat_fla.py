"""`gated_attention` with the names and defaults of fla-core 0.6.

Each returns `(o, state)`.
"""

from typing import Any

import torch
from torch import Tensor

from .._shared.checks import pass_over, refuse, refuse_unknown, values_first
from .._shared.recurrences import in_one_dtype, turned
from .op import gated_attention

__all__ = [
    "chunk_gla",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_recurrent_gla",
    "fused_recurrent_retention",
    "fused_recurrent_simple_gla",
]

Result = tuple[Tensor, Tensor | None]


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Without `gk` nothing decays."""
    states = initial_state, output_final_state, values_first(state_v_first, kwargs)
    refuse_unknown(kwargs)
    refuse(gv=gv, reverse=reverse or None, out=out)
    return _attend(q, k, v, gk, q, scale, *states, cu_seqlens)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    like: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    """Where the dtypes are mixed, `o` has that of `like`."""
    (q, k, v), mixed = in_one_dtype(q, k, v)
    o, final = gated_attention(
        q,
        k,
        v,
        v.new_zeros(v.shape[2:3]) if g is None else g,
        scale=scale,
        initial_state=turned(initial_state, v_first),
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )
    return o.to(like.dtype) if mixed else o, turned(final, v_first)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Result:
    """`g` is a decay's logarithm for each key channel."""
    refuse(return_intermediate_states=return_intermediate_states or None)
    states = initial_state, output_final_state, state_v_first
    return _attend(q, k, v, g, v, scale, *states, cu_seqlens)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """`g` is a decay's logarithm for each token, and `g_gamma` for each head."""
    if g_gamma is not None:
        g = g_gamma if g is None else g.float() + g_gamma
    v_first = values_first(state_v_first, kwargs)
    refuse_unknown(kwargs)
    states = initial_state, output_final_state, reverse, v_first
    return fused_recurrent_gla(q, k, v, g, None, scale, *states, cu_seqlens, out)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """`g` is a decay's logarithm for each token, and `g_gamma` for each head."""
    refuse(head_first=kwargs.get("head_first"))
    pass_over(kwargs)
    states = initial_state, output_final_state, False, state_v_first
    return fused_recurrent_simple_gla(q, k, v, g, g_gamma, scale, *states, cu_seqlens)


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Head `h` keeps `1 - 2 ** (-5 - h)` of its state at each token."""
    heads = torch.arange(v.shape[2], dtype=torch.float32, device=v.device)
    g = torch.log1p(-torch.exp2(-5 - heads))
    v_first = values_first(state_v_first, kwargs)
    refuse_unknown(kwargs)
    states = initial_state, output_final_state, reverse, v_first
    return fused_recurrent_gla(q, k, v, g, None, scale, *states, cu_seqlens, out)


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Head `h` keeps `1 - 2 ** (-5 - h)` of its state at each token."""
    refuse(head_first=kwargs.get("head_first"))
    pass_over(kwargs)
    states = initial_state, output_final_state
    return fused_recurrent_retention(q, k, v, scale, *states, cu_seqlens=cu_seqlens)
