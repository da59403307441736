"""What a call does to the storage of a tensor that it changes in place."""

import torch
from torch import Tensor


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
