"""`causal_conv1d` with the names and defaults of causal-conv1d 1.7, on `[B, D, T]`."""

from torch import Tensor

from .._shared.checks import refuse
from .._shared.recurrences import constant, laid_out_like
from .op import causal_conv1d

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """States are `[B, D, W - 1]`. The result is laid out as `x`."""
    y, final = causal_conv1d(
        _tokens_first(x),
        weight,
        bias,
        activation=activation,
        initial_state=initial_states,
        output_final_state=return_final_states,
        seq_idx=seq_idx,
    )
    y = laid_out_like(x, y.mT)
    if final is None:
        return y
    final = final[:, :, 1 - weight.shape[1] :]
    if (
        final_states_out is None
    ):  # the peer takes a state only with its channels innermost
        return y, final.mT.contiguous().mT
    return y, final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`x` is `[B, D]` or `[B, D, T]`, and `conv_state` moves on in place."""
    refuse(cache_seqlens=cache_seqlens)
    x = constant(x)
    y, _ = causal_conv1d(
        x[:, None] if x.ndim == 2 else _tokens_first(x),
        constant(weight),
        constant(bias),
        activation=activation,
        state=constant(conv_state),
        slots=conv_state_indices,
    )
    return laid_out_like(x, y[:, 0] if x.ndim == 2 else y.mT)


def _tokens_first(x: Tensor) -> Tensor:
    if x.ndim != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [B, D, T]")
    return x.mT
