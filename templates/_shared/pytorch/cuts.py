"""Where a call can be cut into separate calls, from its family's independent sizes.

An entry point may reshape its tensors for the kernels. So a cut is found by trial, on tensors
without memory: double some dimensions, and see which sizes and results double.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..dispatch.dispatcher import Dispatcher

Outline = tuple[tuple[int, ...], torch.dtype] | None  # of a tensor
Dims = tuple[int | None, ...]  # one for each tensor; None where each part has it whole


@dataclass(frozen=True)
class Cut:
    inputs: Dims
    outputs: Dims
    extents: frozenset[int]

    def divides_into(self, parts: int) -> bool:
        """Unequal extents, such as grouped heads, stay aligned only in equal parts."""
        return len(self.extents) == 1 or all(it % parts == 0 for it in self.extents)


class Trial:
    """A call of these outlines. Raises as the call would, if it is not valid."""

    def __init__(
        self, dispatcher: Dispatcher, outlines: Sequence[Outline], options: Any
    ) -> None:
        self.dispatcher, self.outlines, self.options = dispatcher, outlines, options
        self.signature = signature = dispatcher.signature
        self.tensors = dispatcher.readable(
            [it and torch.empty(it[0], dtype=it[1], device="meta") for it in outlines]
        )
        arguments = dispatcher.describe(self.tensors, (options, False))
        self.views, self.values = arguments.tensors, signature.bind(arguments)
        self.results = signature.results(self.values, arguments)

    def cut_through(self, index: int, dim: int) -> Cut | None:
        """The cut that parts this dimension of this input, if there is one."""
        for sizes in self.signature.independent:
            if dim in self._dims(index, sizes):
                return self._cut(sizes, dim)
        return None

    def _dims(self, index: int, sizes: Sequence[str]) -> list[int]:
        """An input's dimensions that are these sizes, or begin with one, or lie in one."""
        tensor, view = self.tensors[index], self.views[index]
        if tensor is None or view is None:
            return []
        declared = self.signature.inputs[index].dims
        spans = [
            (stride, stride * size)
            for name, size, stride in zip(
                declared, view.shape, view.stride(), strict=True
            )
            if name in sizes
        ]
        return [
            dim
            for dim, size in enumerate(tensor.shape)
            if size > 1 and any(a < size * tensor.stride(dim) <= b for a, b in spans)
        ]

    def _cut(self, sizes: Sequence[str], dim: int) -> Cut | None:
        signature = self.signature
        found = [self._dims(it, sizes) for it in range(len(self.tensors))]
        inputs = tuple(dim if dim in it else next(iter(it), None) for it in found)
        into = {**signature.offsets, **signature.slots}
        for operand, tensor, at in zip(
            signature.inputs, self.tensors, inputs, strict=True
        ):
            shared_state = operand.name in signature.states and at is None
            if tensor is not None and (shared_state or into.get(operand.name) in sizes):
                return None
        outlines = [
            it and (_doubled(it[0], at), it[1])
            for it, at in zip(self.outlines, inputs, strict=True)
        ]
        try:
            double = Trial(self.dispatcher, outlines, self.options)
        except ValueError:  # as for the batch of a packed call
            return None
        grown = {name for name, it in self.values.items() if double.values[name] != it}
        outputs = tuple(
            _dim_doubled(a.shape, b.shape) if a and b else None
            for a, b in zip(self.results, double.results, strict=True)
        )
        whole = any(a and b is None for a, b in zip(self.results, outputs, strict=True))
        if whole or not grown <= {*sizes, *signature.derived}:
            return None
        extents = {self.values[it] for it in grown.intersection(sizes)}
        pairs = zip(self.outlines, inputs, strict=True)
        extents |= {it[0][at] for it, at in pairs if it and at is not None}
        return Cut(inputs, outputs, frozenset(extents))


def _doubled(shape: tuple[int, ...], at: int | None) -> tuple[int, ...]:
    return tuple(2 * size if dim == at else size for dim, size in enumerate(shape))


def _dim_doubled(shape: tuple[int, ...], other: tuple[int, ...]) -> int | None:
    dims = (it for it in range(len(shape)) if _doubled(shape, it) == other != shape)
    return next(dims, None)
