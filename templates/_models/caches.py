"""A recurrent layer's part of a transformers cache, left as that layer would leave it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .bounds import Bounds, can_wait, find_bounds, require
from .drafts import is_verify

CONTINUED = (
    "a packed batch is given with a cache that holds earlier tokens; "
    "expected a row for each sequence"
)
RECORDED = (
    "padding follows a token, and the cache records its past; expected padding only "
    "before a row's first token, as the cache could not be rolled back over it"
)


def given_cache(keywords: Mapping[str, Any]) -> Any:
    """The cache among a call's arguments, under any name that a release uses."""
    for name in ("cache", "past_key_values", "cache_params"):
        if (cache := keywords.get(name)) is not None:
            return cache
    return None


def bounds_with(
    parts: Sequence[Any],
    x: Tensor,
    mask: Tensor | None,
    keywords: Mapping[str, Any],
    unpackable: str | None = None,
) -> Bounds:
    """A call's bounds, given these recurrent layers of its cache, if it has one."""
    started = any(it.has_previous_state[0] for it in parts)
    records = any(it.record_past for it in parts[:1])
    unpackable = CONTINUED if started else unpackable
    bounds = find_bounds(x, mask, keywords, unpackable, not records)
    if bounds.offsets is None and bounds.real is not None:
        # Zeros leave a state as it is only while that is zero.
        real = bounds.real
        leads = (real if started else real[:, 1:] >= real[:, :-1]).all()
        require(x, leads, RECORDED)
    return bounds


def was_reset(part: Any) -> bool:
    return hasattr(part, "kernfit_packing") and not part.has_previous_state[0]


class Memory:
    """For one call on `x`. Kernels change the cache's own tensors where that is `in_place`.

    A cache has one state for each row, so it cannot go on after a packed batch.
    """

    window_dtype: torch.dtype | None = None  # where it is not the input's

    def __init__(self, cache: Any, owner: Any, x: Tensor, bounds: Bounds) -> None:
        self.cache, self.index, self.bounds = cache, owner.layer_idx, bounds
        self.layer = layer = cache.layers[self.index]
        self.slot: int = owner.__dict__.get(
            "conv_idx", 0
        )  # Inkling has four to a layer
        self.rows, self.length, _ = x.shape
        self.started: bool = layer.has_previous_state[self.slot]
        self.records: bool = layer.record_past
        self.in_place = not (
            torch.is_grad_enabled() or self.records or bounds.packed is None
        )
        self.verifies = (
            self.records
            and self.started
            and can_wait(x)
            and not (torch.is_grad_enabled() or getattr(cache, "offloading", False))
            and bounds.offsets is None
            and is_verify(layer, self.length)
        )
        if not self.started:
            # A compiled call leaves it to the next one to count the sequences.
            unpacked = bounds.packed is False
            layer.kernfit_packing = None if unpacked else (self.rows, bounds.offsets)
        elif (packing := getattr(layer, "kernfit_packing", None)) is not None:
            rows, offsets = packing
            if offsets.shape[0] > rows + 1:
                raise ValueError(
                    "the cache comes from a packed batch, whose sequences it cannot tell "
                    "apart; expected a new cache, or one that has been reset"
                )

    def forgo(self) -> None:
        """For a packed batch. The cache counts as used, until `reset` clears that."""
        self.layer.has_previous_state[self.slot] = True

    def window(self, x: Tensor, width: int) -> Tensor:
        """The convolution's state, for a kernel to move past `x`, `[B, T, D]`."""
        if not self.started:
            self.append(x.new_empty(self.rows, 0, x.shape[2]), width)
        self._count(self.length)
        return self.layer.conv_states[self.slot]

    def state(self, like: Tensor, shape: Callable[[], Sequence[int]]) -> Tensor:
        """The recurrence's state, for a kernel to change."""
        if not self.started:
            self.keep([like.new_zeros(self.rows, *shape(), dtype=torch.float32)])
        return self.layer.recurrent_states[0]

    def exchange_window(self, x: Tensor, width: int) -> Tensor | None:
        """A copy of the last `width` inputs before `x`, which takes their place."""
        before = None
        if self.started:
            held = self.layer.conv_states[self.slot]
            before = torch.nn.functional.pad(held, (width - held.shape[-1], 0))
        if self.bounds.offsets is None:
            self.append(x, width)
        else:
            offsets = _first(self.bounds.offsets, self.rows + 1)
            self.append(_last_inputs(x[0], before, offsets, width), width)
            self._count(self.length - width)
        return None if before is None else before.contiguous()

    def last_state(self) -> Tensor | None:
        """A copy, as `keep` overwrites the cache's and the gradients need it."""
        return self.layer.recurrent_states[0].clone() if self.started else None

    def keep(self, states: Sequence[Tensor]) -> None:
        """The states after each of the `pieces`."""
        if self.bounds.packed is None:
            states = [_first(it, self.rows) for it in states]
        given = states[0] if len(states) == 1 else list(states)
        self.cache.update_recurrent_state(given, self.index)

    def pieces(self) -> list[slice | None]:
        """The tokens of each scan.

        To be rolled back, as in speculative decoding, a cache wants a state for each of the
        last few tokens.
        """
        wanted = getattr(self.layer, "recurrent_states_to_keep", 0)
        if not (self.records and wanted) or self.length == 1:
            return [None]
        bulk = max(0, self.length - wanted)
        steps: list[slice | None] = [slice(t, t + 1) for t in range(bulk, self.length)]
        return [slice(bulk), *steps] if bulk else steps

    def append(self, x: Tensor, width: int) -> None:
        """To the convolution's state."""
        x = x.mT if self.window_dtype is None else x.mT.to(self.window_dtype)
        self.cache.update_conv_state(
            x, self.index, state_idx=self.slot, conv_kernel_size=width
        )

    def _count(self, tokens: int) -> None:
        counter = getattr(self.layer, "cumulative_length_linear", None)
        if counter is not None and self.slot == 0:
            counter.add_(tokens)


def _first(tensor: Tensor, count: int) -> Tensor:
    """Avoids a slice, for which `torch.compile` would need a data-dependent length."""
    return tensor.index_select(0, torch.arange(count, device=tensor.device))


def _last_inputs(
    x: Tensor, before: Tensor | None, offsets: Tensor, width: int
) -> Tensor:
    """`[B, width, D]`, of the sequences in `x`, `[T, D]`. A short one keeps some of `before`."""
    offsets = offsets.long().clamp(max=len(x))[:, None]
    columns = offsets[1:] + torch.arange(-width, 0, device=x.device)
    ages = (columns - offsets[:-1])[..., None]
    own = x[columns.clamp(min=0)]
    if before is None:
        return torch.where(ages >= 0, own, 0)
    older = before.mT.take_along_dim(width + ages.clamp(max=-1), 1)
    return torch.where(ages >= 0, own, older)
