"""KDA with the names and defaults of fla-core 0.6. Its options include the other delta rules'."""

from typing import Any

from torch import Tensor

from .._shared.checks import refuse
from .._shared.recurrences import turned
from .op import gated_delta_rule

Result = tuple[Tensor, Tensor | None]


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
    """Returns `(o, state)`. Like FLA's, it passes over keywords that it does not know."""
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError(
            "allow_neg_eigval is set; expected use_beta_sigmoid_in_kernel too"
        )
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    elif A_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel is set; expected A_log too")
    elif g is not None and g.ndim == 4:
        A_log = g.new_zeros(g.shape[2]) if A_log is None else A_log.flatten()
        if dt_bias is not None and dt_bias.numel() == g.shape[2] * g.shape[3]:
            dt_bias = dt_bias.reshape(g.shape[2:])
    sigmoid = "twice_sigmoid" if allow_neg_eigval else "sigmoid"
    v_first = state_v_first or kwargs.get("transpose_state_layout")
    o, final = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=turned(initial_state, v_first),
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        beta_activation=sigmoid if use_beta_sigmoid_in_kernel else None,
        lower_bound=lower_bound,
    )
    return o, turned(final, v_first)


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
    return fused_recurrent_kda(
        q,
        k,
        v,
        g,
        beta,
        kwargs.get("A_log"),
        kwargs.get("dt_bias"),
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
        state_v_first or kwargs.get("transpose_state_layout", False),
        cu_seqlens,
    )
