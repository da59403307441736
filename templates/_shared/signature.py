"""An operation's tensors and axes, and the facts of one call of it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from .reading import Declaration, Reading
from .reading import Formula as Formula
from .reading import Operand as Operand
from .reading import Tensors as Tensors
from .reading import dtype_name as dtype_name
from .reading import either as either

# 32-bit variants also add a tile or a segment to a size, hence the second limit.
MAX_OFFSET, MAX_SIZE = 2**31 - 1, 2**30


@dataclass
class Arguments:
    """A call in the kernels' terms.

    `tensors` are the inputs in declared order: views that start at the same address as
    the caller's. `shapes` gives the results whose shape is not the declared one.
    """

    tensors: Tensors
    values: dict[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    strided: Tensors = ()


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Signature(Declaration):
    given: Sequence[Operand] = ()  # from the forward pass or from autograd
    strided: Sequence[str] = ()  # those of them that need not be contiguous
    offsets: Mapping[str, str] = field(default_factory=dict)  # each into a size
    slots: Mapping[str, str] = field(default_factory=dict)  # likewise
    states: Sequence[str] = ()  # the inputs that are changed in place
    independent: Sequence[Sequence[str]] = ()  # sizes that are cut together

    def places(self, names: Sequence[str]) -> list[int]:
        """The positions of these names among the inputs."""
        return [index for index, it in enumerate(self.inputs) if it.name in names]

    def stateful(self) -> list[int]:
        """The places of the states, and of slots that choose rows of nothing else."""
        tensors = [*self.inputs, *self.outputs]
        dims = {dim for it in tensors if it.name not in self.states for dim in it.dims}
        dims = {d for it in tensors if it.name in self.states for d in it.dims} - dims
        slots = [name for name, size in self.slots.items() if size in dims]
        return self.places([*self.states, *slots])

    def bind(self, arguments: Arguments) -> dict[str, Any]:
        """The axes and derived values of a call. Raises if it is not a valid one."""
        given, tensors = dict(arguments.values), arguments.tensors
        for name, value in given.items():
            if problem := self.objection(name, value):
                raise ValueError(f"{name} {problem}")
            if choices := self.choices.get(name):
                given[name] = choices[choices.index(value)]  # 16.0 is cached as 16
        key = *given, *[None if it is None else (it.dtype, it.ndim) for it in tensors]
        if (read := self._readings.get(key)) is None:
            read = self._readings[key] = Reading(self, given, tensors)
        return read(given, tensors)

    def results(
        self, values: Mapping[str, Any], arguments: Arguments
    ) -> list[Result | None]:
        results: list[Result | None] = []
        for name, dims, dtype, when, _ in self.outputs:
            if when and not values[when]:
                results.append(None)
                continue
            shape = arguments.shapes.get(name, [values[dim] for dim in dims])
            results.append(
                Result(tuple(shape), getattr(torch, values.get(dtype, dtype)))
            )
        return results

    def facts(self, arguments: Arguments) -> dict[str, Any]:
        """All that a guard can ask about a call."""
        facts = self.bind(arguments)
        reaches = [prod(it.shape) for it in self.results(facts, arguments) if it]
        tensors = [*arguments.tensors, *arguments.strided]
        for (aligned, strides), tensor in zip(self._layouts, tensors, strict=True):
            if tensor is None or not tensor.numel():
                continue
            facts[aligned], last = tensor.data_ptr() % 16 == 0, 0
            for fact, size, stride in zip(
                strides, tensor.shape, tensor.stride(), strict=True
            ):
                if size > 1:
                    facts[fact] = stride
                    last += (size - 1) * stride
            reaches.append(last)
        # `max` would make a trace fork whenever a different value becomes the largest.
        far = any(it > MAX_OFFSET for it in reaches)
        large = any(facts.get(it, 0) > MAX_SIZE for it in self._sizes)
        facts["index_bits"] = 64 if far or large else 32
        return facts

    @cached_property
    def _readings(self) -> dict[Hashable, Reading]:
        return {}

    @cached_property
    def _sizes(self) -> set[str]:
        return {dim for it in self.inputs for dim in it.dims}

    @cached_property
    def _layouts(self) -> list[tuple[str, list[str]]]:
        """For each tensor that has strides, the facts of its alignment and of those."""
        given = [it for it in self.given if it.name in self.strided]
        return [
            (f"{it.name}_aligned", [f"{it.name}_stride_{dim}" for dim in it.dims])
            for it in (*self.inputs, *given)
        ]
