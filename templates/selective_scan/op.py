"""The entry point of `selective_scan`."""

from typing import Any

from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel, entering, own_start
from .._shared.recurrences import pool_size
from .._shared.signature import Arguments


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-1's scan: `h = exp(A * Δ) * h + outer(Δ * x, B); y = (h @ C + D * x) * silu(z)`.

    `Δ` is `dt + dt_bias`, through softplus if asked. `x`, `dt` and `z` are `[batch, T, channels]`,
    `A` is `[channels, N]`, and `B` and `C` are `[batch, T, N]` or `[batch, T, groups, N]`. If both are
    `None`, `h` gains `x` itself and `y` is its sum. A state is `[sequences, channels, N]`. Returns
    `(y, final state or None)`.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    x, z = autocast(x, z)
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots)

        def final_state(x: Tensor, initial: Tensor | None) -> Any:
            others = None, None, dt_bias, initial, cu_seqlens, None, None
            return OPERATION((x, dt, A, B, C, *others), (dt_softplus, True))[1]

        start = own_start(initial_state, process_group)
        total = final_state(x, start)
        decay = final_state(x.new_zeros(x.shape), total.new_ones(total.shape))
        initial_state = entering(start, total, decay, process_group)
    y, final, _ = OPERATION(
        (x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens, state, slots),
        (dt_softplus, output_final_state),
    )
    assert y is not None
    return y, final


def _with_axis(name: str, tensor: Tensor | None, dims: str, place: int) -> Any:
    """Kernels see one group, or one head of a state, where callers have none."""
    if tensor is not None and tensor.ndim != 3:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {dims}")
    return None if tensor is None else tensor.detach()[(slice(None),) * place + (None,)]


def describe(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    dt_softplus: bool,
    final_state: bool,
) -> Arguments:
    if (B is None) != (C is None):
        raise ValueError("one of B and C is None; expected both, or neither")
    values = {
        "dt_softplus": flag("dt_softplus", dt_softplus),
        "final_state": flag("output_final_state", final_state),
        **pool_size(slots, pool),
    }
    if B is None:
        values["groups"] = 1
    elif B.ndim != 4:
        B = _with_axis("B", B, "[batch, T, N] or [batch, T, groups, N]", 2)
        C = _with_axis("C", C, "[batch, T, N], as B", 2)
    initial = _with_axis("initial_state", initial, "[sequences, channels, N]", 1)
    pool = _with_axis("state", pool, "[sequences, channels, N]", 1)
    shapes = {}
    if x.ndim == 3 and (cu_seqlens is None or cu_seqlens.ndim == 1):
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        shapes["final"] = (sequences, *A.shape)
    tensors = [x, dt, A, B, C, D, z, dt_bias, initial, cu_seqlens, pool, slots]
    return Arguments(tensors, values, shapes)


OPERATION = Operation(__package__, describe)
