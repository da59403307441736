"""Spares the interpreter the type checking of operations that it has seen.

An operation's calls of the builder depend only on its operands' types and its constants,
as a compiler knows no more. So they are noted once, and then made again directly.
"""

import copy
from typing import Any

import triton.language as tl

from kernfit.harness.speedups.steps import Step, written
from kernfit.templates._shared.private_triton import Method, is_builtin, seam, wrap

Handle, Semantic = seam("handle"), type(seam("semantic"))
MOST_RECIPES = 8192
_UNSEEN = object()
# With the operators. None has an effect but through an operand.
OPERATIONS = frozenset(
    """abs arange broadcast_to cast dot exp exp2 expand_dims full load log log2 maximum
    minimum permute reshape rsqrt store to trans where""".split()
)


class _Unusual(Exception):
    """No recipe describes this call."""


class _Recorder:
    """Stands in for the builder during a first call, and notes what is asked of it."""

    def __init__(self, builder: Any, operands: list[Any]) -> None:
        self.builder, self.operands, self.sound = builder, operands, True
        self.varying = set(map(id, operands))  # and then each step's result
        self.constants: list[Any] = []
        self.steps: list[Step] = []

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.builder, name)
        if not callable(member):
            return member

        def noted(*args: Any, **named: Any) -> Any:
            result = member(*args, **named)
            self.sound &= not named
            if any([self._varies(it) for it in args]):
                self.steps.append(Step(name, args, result))
                self.varying.add(id(result))
            else:
                self.constants.append(result)
            return result

        return noted

    def _varies(self, value: Any) -> bool:
        if not isinstance(value, Handle):
            return False
        varies = id(value) in self.varying
        self.sound &= varies or any(it is value for it in self.constants)
        return varies

    def recipe(self, result: Any) -> Method | None:
        """What repeats the call on other handles, unless it went past the builder."""
        if type(result) is tl.tensor:
            self._varies(result.handle)
        elif result is not None:
            return None
        if not self.sound:
            return None
        return written(self.builder, self.operands, self.steps, result)


def _constant(value: Any) -> object:
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is slice:
        return (
            kind,
            _constant(value.start),
            _constant(value.stop),
            _constant(value.step),
        )
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_constant, value)
    if kind is tl.constexpr:
        return kind, _constant(value.value)
    if kind in (float, bool, tl.dtype):
        return kind, repr(value)  # 1, 1.0 and True are equal
    raise _Unusual


def _apart(value: Any) -> Any:
    """A tensor with a handle of its own, lest `x * x` pass for the recipe of `x * y`."""
    if type(value) is tl.tensor:
        return tl.tensor(copy.copy(value.handle), value.type)
    return value


def _builtin(
    name: str, member: Method, builder: Any, recipes: dict[Any, Any]
) -> Method:
    semantic = Semantic(builder)

    def plain(*args: Any, _semantic: Any = None, **named: Any) -> Any:
        return member(*args, **named, _semantic=_semantic or semantic)

    def remembered(*args: Any, _semantic: Any = None, **named: Any) -> Any:
        if _semantic is not None:  # within another operation
            return member(*args, **named, _semantic=_semantic)
        key: list[object] = [member, *named]
        handles = []
        try:
            for it in (*args, *named.values()) if named else args:
                if type(it) is tl.tensor:
                    if type(handle := it.handle) is not Handle:  # a block pointer
                        raise _Unusual
                    handles.append(handle)
                    key += tl.tensor, it.type.name, handle.data.dtype
                else:
                    key.append(_constant(it))
        except _Unusual:
            return plain(*args, **named)
        if (recipe := recipes.get(tuple(key), _UNSEEN)) is not _UNSEEN:
            return recipe(handles) if recipe else plain(*args, **named)

        args, named = tuple(map(_apart, args)), {k: _apart(v) for k, v in named.items()}
        given = (*args, *named.values())
        recorder = _Recorder(
            builder, [it.handle for it in given if type(it) is tl.tensor]
        )
        result = member(*args, **named, _semantic=Semantic(recorder))
        if len(recipes) >= MOST_RECIPES:
            recipes.clear()
        recipes[tuple(key)] = recorder.recipe(result)
        return result

    return remembered if name in OPERATIONS or name.startswith("__") else plain


def remember_recipes() -> None:
    recipes: dict[Any, Any] = {}
    builtins: dict[Method, Method] = {}

    def patch(_: Method, owner: Any, builder: Any, scope: Any) -> None:
        for name, member in list(vars(owner).items()):
            if is_builtin(member):
                if member not in builtins:
                    builtins[member] = _builtin(name, member, builder, recipes)
                scope.set_attr(owner, name, builtins[member])

    wrap("patch builtins", patch)
