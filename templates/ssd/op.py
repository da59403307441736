"""The entry point of `ssd`."""

import math
from typing import Any

from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel, entering_heads
from .._shared.recurrences import (
    adding_channels,
    count,
    for_each_channel,
    limits,
    pool_size,
    step_sizes,
)
from .._shared.signature import Arguments
from .labels import one_row, parted


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    sequences: int | None = None,
    precision: str | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-2's scan: `S *= exp(A * Δ); S += outer(B, Δ * x); y = (C @ S + D * x) * silu(z)`.

    `Δ` is `dt + dt_bias`, through softplus if asked, and held within `dt_limit`. `x` and `z` are
    `[batch, T, heads, P]`, `dt` is `[batch, T, heads]`, `B` and `C` are `[batch, T, groups, N]`,
    and `D` is `[heads]` or `[heads, P]`. A state is `[sequences, heads, N, P]`. Returns
    `(y, final state or None)`.

    A new sequence starts wherever `seq_idx` changes. A row's state starts its first and ends
    its last, unless `sequences` says how many states one row has: then each has its own, as
    with `cu_seqlens`, and the results of any that is left without one are NaN.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    surplus = None
    if sequences is not None:
        if cu_seqlens is not None:
            raise ValueError("sequences and cu_seqlens are both given; expected one")
        labels, sequences = one_row(seq_idx), count("sequences", sequences)
        states = initial_state, state, process_group
        if output_final_state or any(it is not None for it in states):
            cu_seqlens, surplus = parted(labels, sequences, process_group)
            seq_idx = None
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots, seq_idx=seq_idx)
        options = dt_softplus, *limits(dt_limit), True, precision

        def final_state(x: Tensor, initial: Tensor | None) -> Any:
            x, k = autocast(x, B)
            others = None, None, dt_bias, initial, None, cu_seqlens, None, None
            return OPERATION((x, dt, A, k, k, *others), options)[1]

        initial_state = entering_heads(final_state, x, initial_state, process_group)
    x, B, C, z = autocast(x, B, C, z)
    y, final, _ = OPERATION(
        (
            x,
            dt,
            A,
            B,
            C,
            D,
            z,
            dt_bias,
            initial_state,
            seq_idx,
            cu_seqlens,
            state,
            slots,
        ),
        (dt_softplus, *limits(dt_limit), output_final_state, precision),
    )
    assert y is not None
    if surplus is not None:
        y = y.masked_fill(surplus[:, None, None], math.nan)
    return y, final


def describe(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    final_state: bool,
    precision: str | None,
) -> Arguments:
    values = {
        "dt_softplus": flag("dt_softplus", dt_softplus),
        "final_state": flag("output_final_state", final_state),
        "precision": precision,
        **step_sizes(dt_min, dt_max),
        **pool_size(slots, pool),
    }
    skip = for_each_channel(D, x.shape[-1] if x.ndim else 1)
    tokens = [x, dt, A, B, C, skip, z, dt_bias]
    return Arguments([*tokens, initial, seq_idx, cu_seqlens, pool, slots], values)


OPERATION = Operation(__package__, describe, around_backward=adding_channels(5))
