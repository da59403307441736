"""The entry point of `causal_conv1d`."""

from typing import Any

from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel, entering, own_start
from .._shared.recurrences import pool_size
from .._shared.signature import Arguments


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """A causal convolution of each channel of `x`, `[B, T, D]`, with `weight`, `[D, W]`.

    A state is a sequence's last inputs, `[sequences, D, n]` with `n >= W - 1`. Returns
    `(y, final state or None)`.

    A new sequence starts wherever `seq_idx` changes, and a negative label marks padding. A
    row's state then starts its first sequence, and ends its last.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    x, residual = autocast(x, residual)
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots, seq_idx=seq_idx)
        initial_state = _entering(x, weight, initial_state, cu_seqlens, process_group)
    y, final = OPERATION(
        (x, weight, bias, residual, initial_state, cu_seqlens, seq_idx, state, slots),
        (activation, output_final_state),
    )
    assert y is not None
    return y, final


def _entering(
    x: Tensor, weight: Tensor, initial: Any, cu_seqlens: Tensor | None, group: Any
) -> Tensor:
    """A segment shorter than the state only shifts it: its transition is found by shifting an identity."""

    def final_state(x: Tensor, weight: Tensor, initial: Tensor | None) -> Any:
        tensors = x, weight.detach(), None, None, initial, cu_seqlens, None, None, None
        return OPERATION(tensors, (None, True))[1]

    start = own_start(initial, group)
    if cu_seqlens is None:
        x = x[:, -(weight if start is None else start).shape[-1] :]
    total = final_state(x, weight, start)
    sequences, _, n = total.shape
    identity = total.new_ones(n).diag().repeat(sequences, 1, 1)
    zeros = x.new_zeros(*x.shape[:2], n), weight.new_zeros(n, weight.shape[1])
    shift = final_state(*zeros, identity)
    turned = None if start is None else start.mT
    return entering(turned, total.mT, shift.mT, group, mixes=True).mT.contiguous()


def describe(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    activation: str | None,
    final_state: bool,
) -> Arguments:
    values = {
        "activation": "silu" if activation == "swish" else activation,
        "final_state": flag("output_final_state", final_state),
        **pool_size(slots, pool),
    }
    tensors = [x, weight, bias, residual, initial, cu_seqlens, seq_idx, pool, slots]
    return Arguments(tensors, values)


OPERATION = Operation(__package__, describe)
