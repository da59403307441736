"""The entry point of `gated_delta_rule`."""

from typing import Any

from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel, entering_heads
from .._shared.recurrences import bound, pool_size, scaled, with_channels
from .._shared.signature import Arguments


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    l2norm: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_activation: str | None = None,
    precision: str | None = None,
    lower_bound: float | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """`S *= exp(g); S += outer(k, beta * (v - k @ S)); o = scale * q @ S`.

    `q` and `k` are `[B, T, H, K]`, `v` is `[B, T, HV, V]`, and the gates `[B, T, HV]`.
    For a decay of each key channel (KDA), `g` is `[B, T, HV, K]` and `dt_bias` `[HV, K]`.
    With `A_log`, the decay's logarithm is `-exp(A_log) * softplus(g + dt_bias)`, or with
    `lower_bound` too, `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
    Returns `(o, final state or None)`.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots)
        options = scale, True, l2norm, beta_activation, precision, lower_bound

        def final_state(v: Tensor, initial: Tensor | None) -> Any:
            others = g, beta, A_log, dt_bias, initial, cu_seqlens, None, None
            return OPERATION((*autocast(q, k, v), *others), options)[1]

        initial_state = entering_heads(
            final_state, v, initial_state, process_group, True
        )
    o, final = OPERATION(
        (
            *autocast(q, k, v),
            g,
            beta,
            A_log,
            dt_bias,
            initial_state,
            cu_seqlens,
            state,
            slots,
        ),
        (scale, output_final_state, l2norm, beta_activation, precision, lower_bound),
    )
    assert o is not None
    return o, final


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    scale: float | None,
    final_state: bool,
    l2norm: bool,
    beta_activation: str | None,
    precision: str | None,
    lower_bound: float | None,
) -> Arguments:
    per_channel = g is not None and g.ndim > 3
    g = with_channels("g", g, "B, T, HV", per_channel)
    dt_bias = with_channels("dt_bias", dt_bias, "HV", per_channel)
    values: dict[str, Any] = {
        "scale": scaled(scale, q.shape[-1] if q.ndim else 1),
        "per_channel": per_channel,
        "final_state": flag("output_final_state", final_state),
        "l2norm": flag("l2norm", l2norm),
        "beta_activation": beta_activation,
        "precision": precision,
        **bound(lower_bound),
        **pool_size(slots, pool),
    }
    tensors = [q, k, v, g, beta, A_log, dt_bias, initial, cu_seqlens, pool, slots]
    return Arguments(tensors, values)


OPERATION = Operation(__package__, describe)
