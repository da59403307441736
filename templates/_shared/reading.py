"""Takes the axes of a call from its tensors, and says what is wrong with a bad one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .assumptions import filled

Tensors = Sequence[torch.Tensor | None]
Formula = Callable[[Any], Any]


class Operand(NamedTuple):
    name: str
    dims: tuple[str, ...]
    dtype: str
    when: str | None
    alias: str | None = None

    @property
    def label(self) -> str:
        """The name that error messages use for it."""
        return self.alias or self.name


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def either(choices: Sequence[object]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


@dataclass(frozen=True, eq=False)
class Declaration:
    """The part of a signature that decides which calls are valid."""

    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    choices: Mapping[str, Sequence[object]]  # of dtypes, flags and some sizes
    maxima: Mapping[str, int]
    derived: Mapping[str, Formula]
    rules: Sequence[tuple[str, Formula]]  # each with its message

    def placeholders(self) -> dict[str, Any]:
        """Values for the axes that only absent tensors have."""
        values: dict[str, Any] = {dim: 1 for it in self.inputs for dim in it.dims}
        return values | {name: options[0] for name, options in self.choices.items()}

    def objection(self, name: str, value: Any) -> str | None:
        """Why an axis cannot have this value, as the end of a sentence."""
        if name in self.choices and value not in self.choices[name]:
            expected = either([repr(it) for it in self.choices[name]])
            return f"is {value!r}; expected {expected}"
        if name in self.maxima and value > self.maxima[name]:
            return f"is {value}; expected at most {self.maxima[name]}"
        return None


class Reading:
    """Where each axis comes from, in all calls whose tensors have these dtypes and ranks.

    `given` names the axes that come with the call. Each other one is taken from the first
    tensor that has it.
    """

    def __init__(
        self, signature: Declaration, given: Iterable[str], tensors: Tensors
    ) -> None:
        self.signature, self.placeholders = signature, signature.placeholders()
        self.fixed: dict[str, Any] = {}
        self.places: dict[str, int] = {}  # in `dims`
        self.sources: dict[str, int] = {}  # among the inputs
        self.dims: list[str] = []  # of all tensors that are present, in a row
        self.declared: list[str] = []  # their dtypes, as declared and as they are
        self.dtypes: list[str] = []
        given = set(given)
        for index, (operand, tensor) in enumerate(
            zip(signature.inputs, tensors, strict=True)
        ):
            if (
                (flag := operand.when)
                and flag in signature.choices
                and flag not in given
            ):
                self.fixed.setdefault(flag, tensor is not None)
            if tensor is not None:
                self._add(index, tensor, {*given, *signature.derived, *self.sources})
        limited = {*signature.choices, *signature.maxima}
        self.limited = [it for it in self.places if it in limited]

    def _add(self, index: int, tensor: torch.Tensor, known: set[str]) -> None:
        operand, dtype = self.signature.inputs[index], dtype_name(tensor.dtype)
        if tensor.ndim != len(operand.dims):
            raise ValueError(
                f"{operand.label} has shape {list(tensor.shape)}; expected "
                f"{len(operand.dims)} dimensions, [{', '.join(operand.dims)}]"
            )
        for place, dim in enumerate(operand.dims, len(self.dims)):
            if dim not in known:
                self.places[dim], self.sources[dim] = place, index
        self.dims += operand.dims
        self.declared.append(operand.dtype)
        self.dtypes.append(dtype)
        choices = self.signature.choices.get(operand.dtype)
        if choices and operand.dtype not in known:
            if dtype not in choices:
                raise TypeError(
                    f"{operand.label} has dtype {dtype}; expected {either(choices)}"
                )
            self.fixed[operand.dtype], self.sources[operand.dtype] = dtype, index

    def __call__(self, given: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
        """The axes and derived values."""
        signature, values = self.signature, {**given, **self.fixed}
        sizes: list[int] = []
        for tensor in tensors:
            if tensor is not None:
                sizes += tensor.shape
        for name, place in self.places.items():
            values[name] = sizes[place]
        for name in self.limited:
            if problem := signature.objection(name, values[name]):
                index = self.sources[name]
                label, shape = signature.inputs[index].label, tensors[index].shape  # type: ignore[union-attr]
                raise ValueError(f"{label} has shape {list(shape)}: {name} {problem}")
        call = SimpleNamespace()
        known = vars(call)
        known |= self.placeholders
        known |= values
        for message, rule in signature.rules:
            if not rule(call):
                raise ValueError(filled(message, known))
        for name, formula in signature.derived.items():
            values[name] = known[name] = formula(call)
        dtypes = [values.get(it, it) for it in self.declared]
        if sizes != [values[dim] for dim in self.dims] or dtypes != self.dtypes:
            for operand, tensor in zip(signature.inputs, tensors, strict=True):
                if tensor is not None:
                    self._check(operand, tensor, values)
        return values

    def _check(
        self, operand: Operand, tensor: torch.Tensor, values: Mapping[str, Any]
    ) -> None:
        dtype = values.get(operand.dtype, operand.dtype)
        if dtype_name(tensor.dtype) != dtype:
            like = ""
            if operand.dtype in self.sources:
                like = f", as {self.signature.inputs[self.sources[operand.dtype]].label} has"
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
