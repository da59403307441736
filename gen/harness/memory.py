"""Watches every load and store of the interpreter. Imported in that mode alone."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kernfit.templates._shared.private_triton import Method, wrap

UNWRITTEN = -1
GIVEN = -2  # the writer of a state's first contents
SEVERAL = 2**32 - 1  # in place of a program's id


class MemoryFault(Exception):
    pass


class Region:
    """The elements of one tensor, and for one that is written, who wrote and read each."""

    def __init__(
        self, name: str, tensor: torch.Tensor, writable: bool, state: bool = False
    ) -> None:
        self.name, self.itemsize = name, tensor.element_size()
        dims = sorted(
            (s, n)
            for s, n in zip(tensor.stride(), tensor.shape, strict=True)
            if s and n > 1
        )
        extent = 1 + sum((n - 1) * s for s, n in dims) if tensor.numel() else 0
        self.start = tensor.data_ptr()
        self.stop = self.start + extent * self.itemsize
        first = GIVEN if state else UNWRITTEN
        self.writers = np.full(extent, first, np.int64) if writable or state else None
        self.readers = np.full(0 if self.writers is None else extent, -1, np.int64)
        self.elements = None  # stays None if there are no gaps
        reach, dense = 1, True
        for stride, size in dims:
            dense, reach = dense and stride <= reach, reach + (size - 1) * stride
        if not dense and extent:
            offsets = np.zeros(1, np.int64)
            for stride, size in dims:
                offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
            self.elements = np.sort(offsets)

    def indices(self, addresses: Any, verb: str) -> Any:
        found = (addresses - self.start) // self.itemsize
        if self.elements is not None:
            places = np.searchsorted(self.elements, found).clip(
                max=len(self.elements) - 1
            )
            if (self.elements[places] != found).any():
                raise MemoryFault(f"{verb} in a gap of {self.name}")
        return found


class Watch:
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.accesses = 0
        self._launch = 0
        self._program = 0

    @contextlib.contextmanager
    def launch(
        self, regions: Sequence[Region], total: int, choose: Any
    ) -> Iterator[None]:
        """`choose(i)` gives the id of the program that runs i-th, of `total`."""
        self.regions = list(regions)
        self._launch += 1

        def set_grid(original: Method, builder: Any, _: int, y: int, z: int) -> None:
            original(builder, total, y, z)

        def set_program(original: Method, builder: Any, x: int, y: int, z: int) -> None:
            self._program = choose(x)
            original(builder, self._program, y, z)

        def load(original: Method, builder: Any, *args: Any, **more: Any) -> Any:
            pointers, mask, *_ = args
            self._load(pointers, mask)
            return original(builder, *args, **more)

        def store(original: Method, builder: Any, *args: Any) -> Any:
            pointers, _value, mask, *_ = args
            self._store(pointers, mask)
            return original(builder, *args)

        with contextlib.ExitStack() as undo:
            undo.callback(wrap("set grid", set_grid))
            undo.callback(wrap("set program", set_program))
            undo.callback(wrap("load", load))
            undo.callback(wrap("store", store))
            yield

    def _locate(
        self, pointers: Any, mask: Any, verb: str
    ) -> Iterator[tuple[Region, Any]]:
        """Each region that an access touches, with the addresses in it."""
        self.accesses += 1
        addresses = pointers.data.ravel().view(np.int64)
        if not np.asarray(mask.data).all():  # a descriptor's mask is a bare array
            active = np.broadcast_to(mask.data, pointers.data.shape).ravel()
            addresses = addresses[active.astype(bool, copy=False)]
        while addresses.size:
            first, last = int(addresses.min()), int(addresses.max())
            region = next(
                (it for it in self.regions if it.start <= first < it.stop), None
            )
            if region is None:
                near = min(
                    self.regions,
                    key=lambda it: min(abs(first - it.start), abs(first - it.stop)),
                )
                raise MemoryFault(f"{verb} out of bounds, nearest to {near.name}")
            if last < region.stop:  # as nearly always
                yield region, addresses
                return
            inside = addresses < region.stop
            yield region, addresses[inside]
            addresses = addresses[~inside]

    def _load(self, pointers: Any, mask: Any) -> None:
        for region, addresses in self._locate(pointers, mask, "load"):
            if region.writers is None and region.elements is None:
                continue  # an input without gaps has only bounds to check
            indices = region.indices(addresses, "load")
            if region.writers is not None:
                writers = region.writers[indices]
                if (writers == UNWRITTEN).any():
                    raise MemoryFault(
                        f"load from {region.name} where nothing was written"
                    )
                if self._others(writers).any():
                    raise MemoryFault(
                        f"load from {region.name} races another program's store"
                    )
                shared = self._others(region.readers[indices])
                region.readers[indices] = np.where(shared, self._me | SEVERAL, self._me)

    def _store(self, pointers: Any, mask: Any) -> None:
        for region, addresses in self._locate(pointers, mask, "store"):
            indices = region.indices(addresses, "store")
            if region.writers is None:
                raise MemoryFault(f"store to the input {region.name}")
            if self._others(region.writers[indices]).any():
                raise MemoryFault(f"two programs store to one element of {region.name}")
            if self._others(region.readers[indices]).any():
                raise MemoryFault(
                    f"store to {region.name} races another program's load"
                )
            region.writers[indices] = self._me

    def wrote(self, region: Region) -> bool:
        """Whether the launch that is running has stored to it."""
        writers = region.writers
        return writers is not None and bool((writers >> 32 == self._launch).any())

    @property
    def _me(self) -> int:
        return self._launch << 32 | self._program

    def _others(self, programs: Any) -> Any:
        """Which of these are other programs of this launch, which is the latest."""
        return (programs >= self._launch << 32) & (programs != self._me)
