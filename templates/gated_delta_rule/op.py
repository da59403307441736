"""The entry point of `gated_delta_rule`."""

from typing import Any

from torch import Tensor

from .._shared.checks import flag, number
from .._shared.operation import Operation, autocast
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
) -> tuple[Tensor, Tensor | None]:
    """`S *= exp(g); S += outer(k, beta * (v - k @ S)); o = scale * q @ S`.

    `q` and `k` are `[B, T, H, K]`, `v` is `[B, T, HV, V]`, and the gates `[B, T, HV]`.
    With `A_log`, the decay's logarithm is `-exp(A_log) * softplus(g + dt_bias)`.
    Returns `(o, final state or None)`.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.
    """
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
        (scale, output_final_state, l2norm, beta_activation, precision),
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
) -> Arguments:
    width = q.shape[-1] if q.ndim else 1
    values: dict[str, Any] = {
        "scale": max(width, 1) ** -0.5 if scale is None else number("scale", scale),
        "final_state": flag("output_final_state", final_state),
        "l2norm": flag("l2norm", l2norm),
        "beta_activation": beta_activation,
        "precision": precision,
    }
    if pool is not None and pool.ndim and slots is not None:
        values["pool_size"] = pool.shape[0]
    tensors = [q, k, v, g, beta, A_log, dt_bias, initial, cu_seqlens, pool, slots]
    return Arguments(tensors, values)


OPERATION = Operation(__package__, describe)
