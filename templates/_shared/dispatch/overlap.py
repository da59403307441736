"""Whether a state shares memory with another argument, which its kernels would overwrite.

No cached decision can tell, as it holds for any addresses. So each call compares the ranges
that its tensors lie in, and only those whose ranges meet are looked at more closely.
"""

import functools
from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any, NamedTuple

from ..signature import Signature, Tensors

Span = tuple[int, int]  # a tensor's place, and the bytes from its start to its end
Spans = tuple[list[Span], list[Span]]  # of the states, and of all tensors


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def layout_of(tensor: Any) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype.itemsize)


def spans_of(signature: Signature, tensors: Tensors) -> Spans | None:
    """The byte spans of the non-empty tensors. None for a call without a state."""
    states = signature.places(signature.states)
    if all(tensors[it] is None for it in states):
        return None
    spans = [
        (place, _last_byte(_steps(layout_of(it))) + 1)
        for place, it in enumerate(tensors)
        if it is not None and it.numel()
    ]
    return [it for it in spans if it[0] in states], spans


def refuse_overlaps(
    signature: Signature, tensors: Tensors, spans: Spans, addresses: Sequence[int]
) -> None:
    states, everything = spans
    for state, length in states:
        start = addresses[state]
        end = start + length
        for other, span in everything:
            address = addresses[other]
            if address < end and start < address + span and other != state:
                layouts = layout_of(tensors[state]), layout_of(tensors[other])
                refuse_overlap(signature, state, other, *layouts, address - start)


def refuse_overlap(
    signature: Signature, state: int, other: int, a: Layout, b: Layout, distance: int
) -> None:
    """Of the inputs at two places, the second of which starts `distance` bytes later."""
    if overlap(a, b, distance):
        changed, label = signature.inputs[state].label, signature.inputs[other].label
        raise ValueError(
            f"{label} shares memory with {changed}; "
            f"expected separate elements, as {changed} is changed in place"
        )


@functools.lru_cache(1024)
def overlap(a: Layout, b: Layout, distance: int) -> bool:
    """Whether they have a byte in common, if `b` starts `distance` bytes after `a`.

    Some steps forward from the start of `a` must then meet some steps back from the end of `b`.
    """
    if 0 in a.shape or 0 in b.shape:
        return False
    steps = _merged([*_steps(a), *_steps(b)])
    return _reaches(steps, distance + _last_byte(_steps(b)))


def _steps(layout: Layout) -> Iterator[tuple[int, int]]:
    """Each is a stride in bytes, and how often it can be taken."""
    shape, strides, itemsize = layout
    yield 1, itemsize - 1
    for size, stride in zip(shape, strides, strict=True):
        yield stride * itemsize, size - 1


def _last_byte(steps: Any) -> int:
    return sum(stride * count for stride, count in steps)


def _merged(steps: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Shortest first. A stride that adds no gaps to a shorter one becomes more of that."""
    merged: list[tuple[int, int]] = []
    for stride, count in sorted(it for it in steps if all(it)):
        short, many = merged[-1] if merged else (stride + 1, 0)
        if stride % short == 0 and stride <= short * (many + 1):
            merged[-1] = short, many + stride // short * count
        else:
            merged.append((stride, count))
    return merged


def _reaches(steps: list[tuple[int, int]], target: int) -> bool:
    """Whether some combination of these steps adds up to the distance."""
    if not steps:
        return target == 0
    if target % gcd(*(stride for stride, _ in steps)):
        return False
    *shorter, (stride, count) = steps
    least = max(0, -((_last_byte(shorter) - target) // stride))
    counts = range(least, min(count, target // stride) + 1)
    return any(_reaches(shorter, target - it * stride) for it in counts)
