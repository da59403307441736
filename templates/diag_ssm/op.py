"""The entry point of `diag_ssm`."""

from typing import Any

import torch
from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation
from .._shared.pytorch.context_parallel import check_parallel, entering, own_start
from .._shared.signature import Arguments, Tensors

REAL = (torch.float32, torch.float16, torch.bfloat16)


def diag_ssm(
    u: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    precision: str = "split",
    state: Tensor | None = None,
    slots: Tensor | None = None,
    process_group: Any = None,
) -> Any:
    """`x[t] = A * x[t - 1] + B * u[t]` and `y[t] = Re(sum(C * x[t])) + D * u[t]`.

    `u` is `[batch, H, L]`, `[H, L]` or `[L]`; `A`, `B` and `C` are `[H, N]`, real or
    complex. Returns `y`, or `(y, state)` if asked.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots)

        def final_state(u: Tensor, initial: Tensor | None) -> Any:
            return OPERATION(
                (u, A, B, C, None, initial, None, None), (True, precision)
            )[1]

        start = own_start(initial_state, process_group)
        total = final_state(u, start)
        # All of a batch has the same map.
        ones = total.new_ones(A.shape)
        decay = final_state(u.new_zeros(len(A), u.shape[-1]), ones)
        initial_state = entering(start, total, decay, process_group)
    y, final = OPERATION(
        (u, A, B, C, D, initial_state, state, slots), (output_final_state, precision)
    )
    return y if final is None else (y, final)


def convert(
    u: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    *pooling: Tensor | None,
) -> Tensors:
    """Widen mixed coefficients to one dtype, and the initial state to its own."""
    dtypes = {A.dtype, B.dtype, C.dtype}
    wide = torch.complex64 if torch.complex64 in dtypes else torch.float32
    if len(dtypes) > 1 and dtypes <= {*REAL, torch.complex64}:
        A, B, C = A.to(wide), B.to(wide), C.to(wide)
    if state is not None and state.dtype in REAL:
        state = state.to(wide)
    return [u, A, B, C, D, state, *pooling]


def describe(
    u: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    final_state: bool,
    precision: str,
) -> Arguments:
    if not 1 <= u.ndim <= 3:
        raise ValueError(
            f"u has shape {list(u.shape)}; expected [batch, H, L], [H, L] or [L]"
        )
    if A.ndim != 2:
        raise ValueError(f"A has shape {list(A.shape)}; expected [H, N]")
    (H, N), L = A.shape, u.shape[-1]
    leading = list(u.shape[:-1]) or [H]
    if state is not None and list(state.shape) != [*leading, N]:
        raise ValueError(
            f"initial_state has shape {list(state.shape)}; expected {[*leading, N]}"
        )
    if pool is not None and slots is None and list(pool.shape) != [*leading, N]:
        raise ValueError(
            f"state has shape {list(pool.shape)}; expected {[*leading, N]}"
        )
    if u.ndim < 3:
        u = u.detach().expand(1, leading[0], L)
        state = None if state is None else state.detach()[None]
        pool = pool.detach()[None] if pool is not None and slots is None else pool
    values: dict[str, Any] = {
        "final_state": flag("output_final_state", final_state),
        "precision": precision,
    }
    if pool is not None and pool.ndim and slots is not None:
        values["pool_size"] = pool.shape[0]
    shapes = {"y": [*leading, L], "final": [*leading, N]}
    return Arguments([u, A, B, C, D, state, pool, slots], values, shapes)


def around_backward(run: Any, tensors: Tensors, options: Any, upstream: Tensors) -> Any:
    """An input that all heads share gets the sum of their gradients."""
    u, dy = tensors[0], upstream[0]
    assert u is not None and dy is not None
    if u.ndim > 1:
        return run(tensors, options, upstream)
    du, *others = run(tensors, options, upstream, (("d_u", dy.shape),))
    return [du if du is None else du.sum(0), *others]


OPERATION = Operation(
    __package__, describe, convert, around_backward, independent="batch"
)
