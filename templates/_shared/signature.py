"""An operation's tensors and axes, and the facts of one call of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .assumptions import filled

Tensors = Sequence[torch.Tensor | None]
Formula = Callable[[Any], Any]

# 32-bit variants also add a tile or a stretch to a size, hence the second limit.
MAX_OFFSET, MAX_SIZE = 2**31 - 1, 2**30


class Operand(NamedTuple):
    name: str
    dims: tuple[str, ...]
    dtype: str
    when: str | None
    alias: str | None = None

    @property
    def label(self) -> str:
        """Its name for the caller."""
        return self.alias or self.name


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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def either(choices: Sequence[object]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    choices: Mapping[str, Sequence[object]]  # of dtypes, flags and some sizes
    maxima: Mapping[str, int]
    derived: Mapping[str, Formula]
    rules: Sequence[tuple[str, Formula]]  # each with its message
    given: Sequence[Operand] = ()  # from the forward pass or from autograd
    strided: Sequence[str] = ()  # those of them that need not be contiguous
    offsets: Mapping[str, str] = field(default_factory=dict)  # each into a size
    slots: Mapping[str, str] = field(default_factory=dict)  # likewise
    states: Sequence[str] = ()  # the inputs that are changed in place
    independent: Sequence[Sequence[str]] = ()  # sizes that are cut together

    def places(self, names: Sequence[str]) -> list[int]:
        """Where these are among the inputs."""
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
        values = dict(arguments.values)
        for name, value in values.items():
            self._check_choice(name, name, value)
            if choices := self.choices.get(name):
                values[name] = choices[choices.index(value)]  # 16.0 is cached as 16
        present, source = [], {}
        for operand, tensor in zip(self.inputs, arguments.tensors, strict=True):
            if operand.when and operand.when in self.choices:
                values.setdefault(operand.when, tensor is not None)
            if tensor is not None:
                present.append((operand, tensor))
                for name in self._read(operand, tensor, values):
                    source[name] = operand.label
        known = SimpleNamespace(**(self.placeholders() | values))
        for message, rule in self.rules:
            if not rule(known):
                raise ValueError(filled(message, vars(known)))
        for name, formula in self.derived.items():
            values[name] = vars(known)[name] = formula(known)
        for operand, tensor in present:
            self._check(operand, tensor, values, source)
        return values

    def placeholders(self) -> dict[str, Any]:
        """Values for the axes that only absent tensors have."""
        values: dict[str, Any] = {dim: 1 for it in self.inputs for dim in it.dims}
        return values | {name: options[0] for name, options in self.choices.items()}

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
        results = [it.shape for it in self.results(facts, arguments) if it]
        reach = [prod(shape) for shape in results]
        given = [it for it in self.given if it.name in self.strided]
        operands = [*self.inputs, *given]
        tensors = [*arguments.tensors, *arguments.strided]
        for operand, tensor in zip(operands, tensors, strict=True):
            if tensor is None or not tensor.numel():
                continue
            facts[f"{operand.name}_aligned"] = tensor.data_ptr() % 16 == 0
            steps = list(zip(operand.dims, tensor.shape, tensor.stride(), strict=True))
            for dim, size, stride in steps:
                if size > 1:
                    facts[f"{operand.name}_stride_{dim}"] = stride
            reach.append(sum((size - 1) * stride for _, size, stride in steps))
        sizes = [facts.get(dim, 0) for it in self.inputs for dim in it.dims]
        small = (
            max(reach, default=0) <= MAX_OFFSET and max(sizes, default=0) <= MAX_SIZE
        )
        facts["index_bits"] = 32 if small else 64
        return facts

    def _read(
        self, operand: Operand, tensor: torch.Tensor, values: dict[str, Any]
    ) -> list[str]:
        """Take from a tensor the axes that no earlier one gave, and name them."""
        if tensor.ndim != len(operand.dims):
            raise ValueError(
                f"{operand.label} has shape {list(tensor.shape)}; expected "
                f"{len(operand.dims)} dimensions, [{', '.join(operand.dims)}]"
            )
        found: dict[str, Any] = dict(zip(operand.dims, tensor.shape, strict=True))
        if operand.dtype in self.choices:
            found[operand.dtype] = dtype_name(tensor.dtype)
        new = [name for name in found if name not in (*values, *self.derived)]
        for name in new:
            values[name] = found[name]
            if name == operand.dtype:
                if found[name] not in self.choices[name]:
                    raise TypeError(
                        f"{operand.label} has dtype {found[name]}; "
                        f"expected {either(self.choices[name])}"
                    )
            else:
                subject = f"{operand.label} has shape {list(tensor.shape)}: {name}"
                self._check_choice(subject, name, found[name])
        return new

    def _check_choice(self, subject: str, name: str, value: Any) -> None:
        if name in self.choices and value not in self.choices[name]:
            expected = either([repr(it) for it in self.choices[name]])
            raise ValueError(f"{subject} is {value!r}; expected {expected}")
        if name in self.maxima and value > self.maxima[name]:
            raise ValueError(
                f"{subject} is {value}; expected at most {self.maxima[name]}"
            )

    def _check(
        self,
        operand: Operand,
        tensor: torch.Tensor,
        values: Mapping[str, Any],
        source: Mapping[str, str],
    ) -> None:
        dtype = values.get(operand.dtype, operand.dtype)
        if dtype_name(tensor.dtype) != dtype:
            like = (
                f", as {source[operand.dtype]} has" if operand.dtype in source else ""
            )
            raise TypeError(
                f"{operand.label} has dtype {dtype_name(tensor.dtype)}; "
                f"expected {dtype}{like}"
            )
        expected = [values[dim] for dim in operand.dims]
        if list(tensor.shape) != expected:
            raise ValueError(
                f"{operand.label} has shape {list(tensor.shape)}; "
                f"expected [{', '.join(operand.dims)}] = {expected}"
            )
