"""Tensors that change in place: pools for references, and what a call did to one."""

import torch
from torch import Tensor


def padding(pool: Tensor, slots: Tensor | None) -> list[int]:
    """The sequences whose slots lie outside the pool."""
    chosen = [] if slots is None else slots.tolist()
    return [index for index, it in enumerate(chosen) if not 0 <= it < len(pool)]


def gathered(pool: Tensor, slots: Tensor | None) -> Tensor:
    """A copy of each sequence's row, and zeros for padding."""
    if slots is None:
        return pool.clone()
    live = (slots >= 0) & (slots < len(pool))
    rows = pool.new_zeros(len(slots), *pool.shape[1:])
    rows[live] = pool[slots[live]]
    return rows


def scatter(pool: Tensor, slots: Tensor | None, rows: Tensor) -> None:
    """The reverse of `gathered`."""
    if slots is None:
        pool.copy_(rows)
    else:
        live = (slots >= 0) & (slots < len(pool))
        pool[slots[live]] = rows[live].to(pool.dtype)


class Kept:
    """A state, and its whole storage as it was before any call."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.storage = tensor.new_empty(0).set_(tensor.untyped_storage())
        self.before = self.storage.clone()

    def restore(self) -> None:
        self.storage.copy_(self.before)

    def within(self, storage: Tensor) -> Tensor:
        """The state's elements in a copy of its storage."""
        it = self.tensor
        return storage.as_strided(it.shape, it.stride(), it.storage_offset())

    def strays(self, after: Tensor, changed: Tensor) -> tuple[int, int]:
        """How many elements have other bits though the mask `changed` leaves them out:
        those of the state, and those in its gaps and margins."""
        differs = after.view(torch.uint8) != self.before.view(torch.uint8)
        differs = differs.view(len(after), -1).any(1)
        own = self.within(differs)
        return int((own & ~changed).sum()), int(differs.sum() - own.sum())
