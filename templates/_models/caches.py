"""A recurrent layer's part of a transformers cache, left as that layer would leave it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Piece = tuple[slice | None, bool]


class Memory:
    """For one call. Kernels change the cache's own tensors where that is `in_place`."""

    def __init__(self, cache: Any, index: int) -> None:
        self.cache, self.index, self.layer = cache, index, cache.layers[index]
        self.started: bool = self.layer.has_previous_state[0]
        self.in_place = not (torch.is_grad_enabled() or self.layer.record_past)
        if not self.started and getattr(self.layer, "kernfit_packed", False):
            raise ValueError(
                "the cache comes from a packed batch, whose sequences it cannot tell "
                "apart; expected a new cache"
            )

    def forgo(self) -> None:
        """For a packed batch: a cache has one state for each row, not for each sequence."""
        if self.started:
            raise ValueError(
                "a packed batch is given with a cache that holds earlier tokens; "
                "expected a row for each sequence"
            )
        self.layer.kernfit_packed = True

    def window(self, x: Tensor, width: int) -> Tensor:
        """The convolution's state, for a kernel to move past `x`, `[B, T, D]`."""
        if not self.started:
            self._append(x[:, :0], width)
        counter = getattr(self.layer, "cumulative_length_linear", None)
        if counter is not None:
            counter.add_(x.shape[1])
        return self.layer.conv_states[0]

    def state(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """The recurrence's state, for a kernel to change."""
        if not self.started:
            self.keep([like.new_zeros(like.shape[0], *shape, dtype=torch.float32)])
        return self.layer.recurrent_states[0]

    def exchange_window(self, x: Tensor, width: int) -> Tensor | None:
        """A copy of the last `width` inputs before `x`, which takes their place."""
        before = None
        if self.started:
            held = self.layer.conv_states[0]
            before = torch.nn.functional.pad(held, (width - held.shape[-1], 0))
        self._append(x, width)
        return None if before is None else before.contiguous()

    def last_state(self) -> Tensor | None:
        """A copy, as `keep` overwrites the cache's and the gradients need it."""
        return self.layer.recurrent_states[0].clone() if self.started else None

    def keep(self, states: Sequence[Tensor]) -> None:
        """The states after each of the `pieces`."""
        given = states[0] if len(states) == 1 else list(states)
        self.cache.update_recurrent_state(given, self.index)

    def pieces(self, length: int) -> list[Piece]:
        """The tokens of each scan, and whether it is a step.

        To be rolled back, as in speculative decoding, a cache wants a state for each of the
        last few tokens.
        """
        wanted = getattr(self.layer, "recurrent_states_to_keep", 0)
        if not (self.layer.record_past and wanted) or self.started and length == 1:
            return [(None, self.started and length == 1)]
        bulk = max(0, length - wanted)
        steps: list[Piece] = [(slice(it, it + 1), True) for it in range(bulk, length)]
        return [(slice(bulk), False), *steps] if bulk else steps

    def _append(self, x: Tensor, width: int) -> None:
        self.cache.update_conv_state(x.mT, self.index, conv_kernel_size=width)
