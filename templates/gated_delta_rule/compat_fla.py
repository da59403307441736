"""`gated_delta_rule` with the names and defaults of fla-core 0.6."""

from typing import Any

import torch
from torch import Tensor

from .._shared.checks import pass_over, refuse, refuse_unknown, values_first
from .fla_kda import chunk_kda, fused_recurrent_kda
from .fla_options import (
    NO_GATE,
    Gate,
    Result,
    delta_rule,
    refuse_beta_by_channel,
    sigmoid_of_beta,
)

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Returns `(o, state)`. `beta` is 1 by default, and may have a number for each value channel."""
    v_first = values_first(state_v_first, kwargs)
    refuse_unknown(kwargs)
    refuse(gv=gv)
    if gk is not None:
        refuse(gk_with_use_gate_in_kernel=use_gate_in_kernel or None)
        g = gk if g is None else gk.float() + g[..., None]
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    return delta_rule(
        q,
        k,
        v,
        g,
        beta,
        v,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        _gate(use_gate_in_kernel, A_log, dt_bias),
        sigmoid_of_beta(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first,
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Returns `(o, state)`."""
    refuse(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states or None,
        head_first=kwargs.get("head_first"),
    )
    refuse_beta_by_channel(beta)
    v_first = values_first(state_v_first, kwargs)
    gate = _gate(
        kwargs.pop("use_gate_in_kernel", False),
        kwargs.pop("A_log", None),
        kwargs.pop("dt_bias", None),
    )
    pass_over(kwargs)
    return delta_rule(
        q,
        k,
        v,
        g,
        beta,
        q,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        gate,
        sigmoid_of_beta(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first,
    )


def _gate(in_kernel: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> Gate:
    if in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel is set; expected A_log too")
    return (A_log, dt_bias, None) if in_kernel else NO_GATE


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """The rule without a decay."""
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    states = initial_state, output_final_state
    return delta_rule(
        q, k, v, None, beta, q, scale, *states, use_qk_l2norm_in_kernel, cu_seqlens
    )


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """The rule without a decay."""
    refuse(head_first=kwargs.get("head_first"))
    refuse_beta_by_channel(beta)
    pass_over(kwargs)
    return fused_recurrent_delta_rule(
        q,
        k,
        v,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
    )
