"""FLA's functions for the gated layers, called with the arguments of kernfit's operations."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def delta_rule(*tokens: Tensor, l2norm: bool, **options: Any) -> Any:
    from fla.ops import gated_delta_rule as ops

    q, k, v, g, beta = tokens
    form = "fused_recurrent" if q.shape[1] == 1 else "chunk"
    return getattr(ops, f"{form}_gated_delta_rule")(
        q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=l2norm, **options
    )


def convolution(
    x: Tensor, weight: Tensor, activation: str, state: Tensor | None = None
) -> Any:
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update

    if state is None:
        return causal_conv1d(x, weight, activation=activation)[0]
    return causal_conv1d_update(x, state, None, weight, None, activation)[0]


def gated_norm(x: Tensor, z: Tensor, weight: Tensor) -> Any:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, z, weight, None)


def delta_mixer(
    *inputs: Tensor,
    key_heads: int,
    conv_state: Tensor | None = None,
    state: Tensor | None = None,
) -> Any:
    qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight = inputs
    mixed, values = convolution(qkv, conv_weight, "silu", conv_state), z[0, 0].numel()
    q, k = mixed[..., :-values].unflatten(2, (2, key_heads, -1)).unbind(2)
    o, _ = delta_rule(
        *(q, k, mixed[..., -values:].view_as(z), a, b),
        l2norm=True,
        A_log=A_log,
        dt_bias=dt_bias,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        initial_state=state,
        output_final_state=state is not None,
    )
    return gated_norm(o, z, norm_weight)


GATED: dict[str, Callable[..., Any]] = {
    "gated_delta_rule": delta_rule,
    "causal_conv1d": convolution,
    "gated_rms_norm": gated_norm,
    "gated_delta_mixer": delta_mixer,
}
