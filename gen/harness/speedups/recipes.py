"""Spares the interpreter the type checking of operations that it has seen.

An operation's calls of the builder depend only on its operands' types and its constants,
as a compiler knows no more. So they are noted once, and then made again directly.
"""

import copy
from typing import Any

import triton.language as tl

from kernfit.templates._shared.private_triton import Method, is_builtin, seam, wrap

Handle, Semantic = seam("handle"), type(seam("semantic"))
MOST_RECIPES = 8192
# With the operators. None has an effect but through an operand.
OPERATIONS = frozenset(
    """abs arange broadcast_to cast dot exp exp2 expand_dims full load log log2 maximum
    minimum permute reshape rsqrt store to trans where""".split()
)


class _Unusual(Exception):
    """No recipe describes this call."""


class _Recipe:
    """Stands in for the builder during a first call, and can then repeat it."""

    def __init__(self, builder: Any, operands: list[Any]) -> None:
        self.builder, self.sound = builder, True
        self.handles = [it.handle for it in operands]  # then each step's result
        self.constants: list[Any] = []
        self.steps: list[tuple[str, tuple[Any, ...], list[tuple[int, int]]]] = []
        self.result: dict[str, Any] | None = None
        self.place: int | None = None

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.builder, name)
        if not callable(member):
            return member

        def noted(*args: Any, **named: Any) -> Any:
            result = member(*args, **named)
            self.sound &= not named
            places = [(n, self._place(it)) for n, it in enumerate(args)]
            varying = [(n, place) for n, place in places if place is not None]
            if varying:
                fixed = tuple(
                    it if at is None else None
                    for it, (_, at) in zip(args, places, strict=True)
                )
                self.steps.append((name, fixed, varying))
            (self.handles if varying else self.constants).append(result)
            return result

        return noted

    def _place(self, value: Any) -> int | None:
        """Where a value is among the handles, unless it is a constant."""
        if not isinstance(value, Handle):
            return None
        for place, handle in enumerate(self.handles):
            if handle is value:
                return place
        self.sound &= any(it is value for it in self.constants)
        return None

    def close(self, result: Any) -> None:
        if type(result) is tl.tensor:
            self.result, self.place = dict(vars(result)), self._place(result.handle)
            if self.place is not None:
                self.result["handle"] = None
        else:
            self.sound &= result is None
        self.handles, self.constants = [], []

    def repeat(self, handles: list[Any]) -> Any:
        builder = self.builder
        for name, fixed, varying in self.steps:
            args = list(fixed)
            for position, place in varying:
                args[position] = handles[place]
            handles.append(getattr(builder, name)(*args))
        if self.result is None:
            return None
        result = object.__new__(tl.tensor)
        result.__dict__ = self.result.copy()
        if self.place is not None:
            result.handle = handles[self.place]
        return result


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
        parts: list[object] = [member, *named]
        handles = []
        try:
            for it in (*args, *named.values()):
                if type(it) is tl.tensor:
                    handles.append(it.handle)
                    parts.append((it.type.name,))
                else:
                    parts.append(_constant(it))
        except _Unusual:
            return plain(*args, **named)
        key = tuple(parts)
        if recipe := recipes.get(key):
            return recipe.repeat(handles) if recipe.sound else plain(*args, **named)

        args, named = tuple(map(_apart, args)), {k: _apart(v) for k, v in named.items()}
        operands = [it for it in (*args, *named.values()) if type(it) is tl.tensor]
        recipe = _Recipe(builder, operands)
        result = member(*args, **named, _semantic=Semantic(recipe))
        recipe.close(result)
        if len(recipes) >= MOST_RECIPES:
            recipes.clear()
        recipes[key] = recipe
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
