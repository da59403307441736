"""Shared memory, and the barriers in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import triton.language as tl

from kernfit.harness.gluon.ordering import Clock
from kernfit.harness.gluon.turns import ScheduleFault
from kernfit.templates._shared.private_triton import seam


def number(value: Any) -> int:
    """Of a scalar or a constant."""
    return int(getattr(value, "value", value).__index__())


@dataclass(frozen=True, eq=False)
class Shared:
    """A view. Layouts are ignored."""

    data: Any
    dtype: Any
    check_read: Callable[[Any], None]

    @classmethod
    def allocated(
        cls, dtype: Any, shape: Sequence[Any], check_read: Callable[[Any], None]
    ) -> Self:
        dtype = getattr(dtype, "value", dtype)
        data = np.empty([*map(number, shape)], seam("numpy dtype")(dtype))
        (shared := cls(data, dtype, check_read)).spoil()
        return shared

    def spoil(self) -> None:
        """With NaN, or -1."""
        self.data.view(f"i{self.data.itemsize}")[...] = -1

    def index(self, index: Any) -> Self:
        if not 0 <= (at := number(index)) < len(self.data):
            raise ScheduleFault(f"index {at} of {len(self.data)} in shared memory")
        return replace(self, data=self.data[at])

    def slice(self, start: Any, length: Any, dim: Any = 0) -> Self:
        part = slice(number(start), number(start) + number(length))
        return replace(self, data=self.data[(*[slice(None)] * number(dim), part)])

    def permute(self, order: Sequence[Any]) -> Self:
        return replace(self, data=self.data.transpose([*map(number, order)]))

    def reshape(self, shape: Sequence[Any]) -> Self:
        return replace(self, data=self.data.reshape([*map(number, shape)]))

    def reinterpret(self, dtype: Any, shape: Sequence[Any], _: Any) -> Self:
        dtype = getattr(dtype, "value", dtype)
        data = self.data.view(seam("numpy dtype")(dtype))
        return replace(self, data=data, dtype=dtype).reshape(shape)

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    def load(self, _: Any = None) -> Any:
        self.check_read(self.data)
        kind = tl.block_type(self.dtype, self.shape)
        return tl.tensor(seam("handle")(self.data.copy(), self.dtype), kind)

    def store(self, tile: Any) -> None:
        if tile.dtype != self.dtype:
            raise ScheduleFault(f"a store of {tile.dtype} to {self.dtype}")
        self.data[...] = tile.handle.data

    @property
    def address(self) -> int:
        return int(self.data.ctypes.data)


@dataclass
class Barrier:
    """A phase ends with its last arrival and its last byte. Copies land only when they are waited for."""

    count: int
    phases: int = 0
    arrivals: int = 0
    missing_bytes: int = 0
    copies: list[Callable[[], int]] = field(default_factory=list)
    # What the arrivals knew: those of this phase, and of all that have ended.
    arriving: Clock = field(default_factory=Clock)
    known: Clock = field(default_factory=Clock)

    def arrive(self, known: Clock, count: int, expected_bytes: int = 0) -> None:
        self.arriving |= known
        self.arrivals += count
        self.missing_bytes += expected_bytes
        if self.arrivals > self.count:
            raise ScheduleFault(
                "an arrival at a barrier whose phase has all of its own"
            )
        self._end_phase()

    def has_ended(self, parity: int) -> bool:
        while self.copies and self.phases % 2 == parity:
            self.missing_bytes -= self.copies.pop(0)()
            self._end_phase()
        return self.phases % 2 != parity

    def _end_phase(self) -> None:
        if self.arrivals == self.count and not self.missing_bytes:
            self.phases, self.arrivals = self.phases + 1, 0
            self.known |= self.arriving
