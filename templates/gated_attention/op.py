"""The entry point of `gated_attention`."""

from typing import Any

from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel, entering_heads
from .._shared.recurrences import pool_size, scaled, with_channels
from .._shared.signature import Arguments


def gated_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    precision: str | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """`S *= exp(g); S += outer(k, v); o = scale * q @ S`.

    `q` and `k` are `[B, T, H, K]`, and `v` is `[B, T, HV, V]`. `g` is `[B, T, HV, K]` (GLA),
    `[B, T, HV]` (simple GLA) or `[HV]` (retention). Returns `(o, final state or None)`.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots)
        same: dict[str, Any] = {"cu_seqlens": cu_seqlens, "precision": precision}

        def final_state(v: Tensor, initial: Tensor | None) -> Any:
            return gated_attention(
                q, k, v, g, initial_state=initial, output_final_state=True, **same
            )[1]

        initial_state = entering_heads(final_state, v, initial_state, process_group)
    if isinstance(g, Tensor) and g.ndim == 1 and isinstance(q, Tensor):
        g = g.expand(*q.shape[:2], -1)
    o, final = OPERATION(
        (*autocast(q, k, v), g, initial_state, cu_seqlens, state, slots),
        (scale, output_final_state, precision),
    )
    assert o is not None
    return o, final


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    scale: float | None,
    final_state: bool,
    precision: str | None,
) -> Arguments:
    values = {
        "scale": scaled(scale, q.shape[-1] if q.ndim else 1),
        "per_channel": g.ndim > 3,
        "final_state": flag("output_final_state", final_state),
        "precision": precision,
        **pool_size(slots, pool),
    }
    decay = with_channels("g", g, "B, T, HV", g.ndim > 3)
    return Arguments([q, k, v, decay, initial, cu_seqlens, pool, slots], values)


OPERATION = Operation(__package__, describe)
