"""KDA with the names and defaults of fla-core 0.6."""

from math import prod
from typing import Any

from torch import Tensor

from .._shared.checks import pass_over, refuse, values_first
from .fla_options import (
    NO_GATE,
    Gate,
    Result,
    delta_rule,
    refuse_beta_by_channel,
    sigmoid_of_beta,
)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Returns `(o, state)`. `beta` may have a number for each value channel."""
    v_first = values_first(state_v_first, kwargs)
    pass_over(kwargs)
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
        _gate(use_gate_in_kernel, g, A_log, dt_bias, lower_bound),
        sigmoid_of_beta(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Returns `(o, state)`. Any gate is safe here, so `safe_gate` changes nothing."""
    refuse(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states or None,
    )
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError(
            "safe_gate and use_gate_in_kernel are set; expected lower_bound too"
        )
    refuse_beta_by_channel(beta)
    v_first = values_first(state_v_first, kwargs)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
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
        _gate(use_gate_in_kernel, g, A_log, dt_bias, lower_bound),
        sigmoid_of_beta(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first,
    )


def _gate(
    in_kernel: bool,
    g: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
) -> Gate:
    """Without `A_log` the rate is 1."""
    if not in_kernel:
        return NO_GATE
    if g is None:
        raise ValueError("use_gate_in_kernel is set; expected g too")
    A_log = g.new_zeros(g.shape[2:3]) if A_log is None else A_log.flatten()
    if dt_bias is not None and dt_bias.numel() == prod(g.shape[2:]):
        dt_bias = dt_bias.reshape(g.shape[2:])
    return A_log, dt_bias, lower_bound
