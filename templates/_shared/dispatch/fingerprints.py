"""Keys that decide all facts of a call. Reading them is most of its host time."""

import functools
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch

from ..checks import PLAIN
from ..private_torch import lazily_negated, tensor_guard
from ..tracing.views import View

MOST_OUTLINES = 4096
MOST_ALIKE = 4  # calls with one outline

Check = Callable[..., bool]
Fingerprint = tuple[Hashable, tuple[int, ...]]  # the sizes and strides stand apart
Key = frozenset[Fingerprint]  # with one element; a frozenset caches its hash


def fingerprint(tensors: Any, extra: Hashable) -> tuple[Fingerprint, list[int]]:
    """A key that decides all facts of a call, and the tensors' addresses."""
    kind: list[Hashable] = [extra]
    numbers: list[int] = []
    pointers = []
    for it in tensors:
        if it is None:
            kind.append(None)
            pointers.append(0)
        else:
            pointer, strides = it.data_ptr(), it.stride()
            lazy = it.is_neg() or it.is_conj()
            kind += len(strides), it.dtype, it.device, pointer & 15, lazy
            numbers += it.shape
            numbers += strides
            pointers.append(pointer)
    return (tuple(kind), tuple(numbers)), pointers


def stand_ins(tensors: Any, numbers: Iterable[Any]) -> list[Any]:
    """Like these tensors, but with other numbers for their fingerprint's."""
    left = iter(numbers)

    def view(it: torch.Tensor) -> View:
        shape, strides = tuple(islice(left, it.ndim)), tuple(islice(left, it.ndim))
        return View(shape, strides, it.dtype, it.device, it.data_ptr() & 15)

    return [None if it is None else view(it) for it in tensors]


class Fingerprints:
    """Remembers fingerprints, so that a repeated call need not spell out its own.

    An outline, quick to read, finds the candidates. Torch's C++ guard then compares
    shapes, strides, dtypes, devices and lazy bits in one step.
    """

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[tuple[Check, Key], ...]] = {}

    def of(self, tensors: Any, extra: Hashable) -> tuple[Key, list[int]]:
        parts: list[Hashable] = [extra]
        pointers, present = [], []
        for it in tensors:
            if it is None:
                parts.append(None)
                pointers.append(0)
            else:
                pointer = it.data_ptr()
                parts.append(it.numel() * 16 + pointer % 16)
                pointers.append(pointer)
                present.append(it)
        outline = tuple(parts)
        alike = self._seen.get(outline, ())
        for check, key in alike:
            if check(*present):
                return key, pointers

        key = frozenset([fingerprint(tensors, extra)[0]])
        for it in () if PLAIN.issuperset(map(type, present)) else present:
            if it.numel() and not it.data_ptr():
                raise TypeError(
                    f"a {type(it).__name__} has no memory of its own; expected a plain tensor"
                )
        if outline not in self._seen:  # many never recur, so make no guard yet
            if len(self._seen) >= MOST_OUTLINES:
                self._seen.clear()
            self._seen[outline] = ()
        elif guard := guard_of(present):
            self._seen[outline] = ((guard, key), *alike[: MOST_ALIKE - 1])
        return key, pointers


def guard_of(tensors: list[torch.Tensor]) -> Check | None:
    """A check that others differ from these in their addresses alone, if torch has one."""
    if not PLAIN.issuperset(map(type, tensors)) or not _guards_work():
        return None
    check = tensor_guard(*tensors)
    return check if check(*tensors) else None  # not if a tensor is passed twice


@functools.cache
def _guards_work() -> bool:
    """The guard is private to torch, so it is used only if it tells tensors apart.

    A thread of its own is free of the caller's modes: a compiled graph's first run hides lazy bits.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_tells_apart).result()


def _tells_apart() -> bool:
    try:
        x = torch.empty(2, 2, dtype=torch.complex64, device="cpu")
        others = [
            x.T,
            x[:1],
            x.view(torch.int64),
            x.conj(),
            lazily_negated(x),
            x.to("meta"),
            torch.empty_like(x, requires_grad=True),
            torch.nn.Parameter(x, requires_grad=False),
            None,
        ]
        check = tensor_guard(x)
        return check(x) and not any(map(check, others))
    except (AttributeError, TypeError, RuntimeError):
        return False
