"""The entry point of `causal_conv1d`."""

from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation, autocast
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
) -> tuple[Tensor, Tensor | None]:
    """A causal convolution of each channel of `x`, `[B, T, D]`, with `weight`, `[D, W]`.

    A state is a sequence's last inputs, `[sequences, D, n]` with `n >= W - 1`. Returns
    `(y, final state or None)`.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.
    """
    x, residual = autocast(x, residual)
    y, final = OPERATION(
        (x, weight, bias, residual, initial_state, cu_seqlens, seq_idx, state, slots),
        (activation, output_final_state),
    )
    assert y is not None
    return y, final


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
