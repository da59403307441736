"""Writes an operation's calls of the interpreter's builder as one Python function.

The commonest calls become the numpy call that they end in. The rest go to the builder,
and so does all that the mended interpreter treats in its own way: bf16, and boolean sums.
"""

import functools
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kernfit.templates._shared.private_triton import Method, seam

Handle, Builder = seam("handle"), seam("builder class")
_compiled = functools.cache(
    functools.partial(compile, filename="<recipe>", mode="exec")
)
# Stands for the builder, to learn which function of numpy's a binary operation is.
_SPY = SimpleNamespace(binary_op=lambda left, right, function: function)
_BINARY = re.compile(r"create_(f?(add|sub|mul)|fdiv|and|x?or|shl|lshr|[if]cmp[A-Z]+)")
_CASTS = {f"create_{it}" for it in "int_cast si_to_fp ui_to_fp fp_ext fp_trunc".split()}


class Step(NamedTuple):
    """One call of the builder, as it was first made."""

    name: str
    args: tuple[Any, ...]
    result: Any


def _on_arrays(step: Step) -> tuple[Method, bool] | None:
    """The step as a function of its handles' arrays, and whether that broadcasts them."""
    name, args, result = step
    handles = [it for it in (*args, result) if isinstance(it, Handle)]
    if not isinstance(result, Handle) or any(it.dtype.is_bf16() for it in handles):
        return None
    shape, dtype = result.data.shape, result.data.dtype
    alike = all(it.data.dtype == dtype for it in handles[-3:])
    if _BINARY.fullmatch(name):
        function = getattr(Builder, name)(_SPY, *args)
        wraps = function in (np.add, np.subtract) and args[0].data.dtype == bool
        if not wraps and function(*(it.data for it in args)).dtype == dtype:
            return function, True
    elif name == "create_select" and alike:
        return np.where, True
    elif name == "create_addptr":
        width = max(1, args[0].get_element_ty().primitive_bitwidth // 8)
        return lambda base, offset: base + width * offset.astype(np.uint64), True
    elif name == "create_broadcast":
        return lambda array: np.broadcast_to(array, shape), False
    elif name == "create_expand_dims":
        index = (slice(None),) * (args[1] % len(shape)) + (None,)
        return lambda array: array[index], False
    elif name == "create_splat":
        return functools.partial(_filled, shape, dtype), False
    elif name in _CASTS:
        return lambda array: array.astype(dtype), False
    return None


def _filled(shape: tuple[int, ...], dtype: Any, value: Any) -> Any:
    array = np.empty(shape, dtype)
    array[...] = value
    return array


class _Writer:
    """A handle is written only when something needs it, which drops most broadcasts."""

    def __init__(self, builder: Any, operands: Sequence[Any]) -> None:
        self.scope: dict[str, Any] = {"builder": builder, "new": object.__new__}
        self.lines: list[str] = []
        # By the `id` of a handle of the first call. Any other handle is a constant.
        self.handles = {id(it): f"handles[{n}]" for n, it in enumerate(operands)}
        self.arrays: dict[int, str] = {}
        self.direct: dict[int, tuple[Step, Method, bool]] = {}

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def assigned(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def add(self, step: Step) -> None:
        if found := _on_arrays(step):
            self.direct[id(step.result)] = step, *found
        else:  # looked up at each call, as `verify` replaces loads and stores
            call = f"builder.{step.name}({', '.join(map(self.value, step.args))})"
            self.handles[id(step.result)] = self.assigned(call)

    def value(self, it: Any) -> str:
        if not isinstance(it, Handle):
            return self.constant(it)
        if id(it) in self.direct and id(it) not in self.handles:
            array, name = self.array(it), self.assigned(f"new({self.constant(Handle)})")
            fields = f"{array}, {self.constant(it.dtype)}, {{}}"
            self.lines.append(f"{name}.data, {name}.dtype, {name}.attr = {fields}")
            self.handles[id(it)] = name
        return self.handles.get(id(it)) or self.constant(it)

    def array(self, it: Any) -> str:
        if id(it) not in self.direct:
            return f"{self.value(it)}.data"
        if id(it) not in self.arrays:
            step, function, broadcasts = self.direct[id(it)]
            operands = [arg for arg in step.args if isinstance(arg, Handle)]
            if broadcasts:
                small = list(map(self._before_broadcast, operands))
                shapes = (arg.data.shape for arg in small)
                if np.broadcast_shapes(*shapes) == it.data.shape:
                    operands = small
            call = f"{self.constant(function)}({', '.join(map(self.array, operands))})"
            self.arrays[id(it)] = self.assigned(call)
        return self.arrays[id(it)]

    def _before_broadcast(self, it: Any) -> Any:
        found = self.direct.get(id(it))
        return found[0].args[0] if found and found[0].name == "create_broadcast" else it


def written(
    builder: Any, operands: Sequence[Any], steps: Sequence[Step], result: Any
) -> Callable[[list[Any]], Any]:
    """A function of other handles like `operands`. `result` is a tensor or None."""
    writer = _Writer(builder, operands)
    for step in steps:
        writer.add(step)
    if result is not None:
        fields = writer.constant(vars(result) | {"handle": None})
        handle = writer.value(result.handle)
        tensor = writer.assigned(f"new({writer.constant(tl.tensor)})")
        writer.lines += [
            f"{tensor}.__dict__ = {fields}.copy()",
            f"{tensor}.handle = {handle}",
            f"return {tensor}",
        ]
    text = "\n ".join(["def repeat(handles):", *writer.lines, "return None"])
    exec(_compiled(text), writer.scope)
    return writer.scope["repeat"]
