"""`gated_attention` with the names and defaults of fla-core 0.6.

Each returns `(o, state)`. Like FLA's, most pass over keywords that they do not know.
"""

from typing import Any

import torch
from torch import Tensor

from .._shared.checks import refuse
from .._shared.recurrences import turned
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
    refuse(gv=gv, reverse=reverse or None, out=out, head_first=kwargs.get("head_first"))
    v_first = state_v_first or kwargs.get("transpose_state_layout")
    o, final = gated_attention(
        q,
        k,
        v,
        v.new_zeros(v.shape[2:3]) if gk is None else gk,
        scale=scale,
        initial_state=turned(initial_state, v_first),
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )
    return o, turned(final, v_first)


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
    states = initial_state, output_final_state, False, state_v_first
    return fused_recurrent_gla(q, k, v, g, None, scale, *states, cu_seqlens)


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
    states = initial_state, output_final_state, reverse, state_v_first
    return fused_recurrent_gla(
        q, k, v, g, None, scale, *states, cu_seqlens, out, **kwargs
    )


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
    states = initial_state, output_final_state, False, state_v_first
    return fused_recurrent_simple_gla(
        q, k, v, g, g_gamma, scale, *states, cu_seqlens, **kwargs
    )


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
    states = initial_state, output_final_state, reverse, state_v_first
    return fused_recurrent_gla(
        q, k, v, g, None, scale, *states, cu_seqlens, out, **kwargs
    )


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
    states = initial_state, output_final_state
    return fused_recurrent_retention(q, k, v, scale, *states, cu_seqlens=cu_seqlens)
