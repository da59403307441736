"""All that is known about one value."""

import ast
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from kernfit.specialize.kinds import dtypes, shapes
from kernfit.specialize.kinds.dtypes import ANY, OTHER, WHOLE, Types, only
from kernfit.specialize.kinds.shapes import Shape
from kernfit.specialize.nodes import ElementType

# A whole number times some values, each of which a unique text stands for.
Monomial = tuple[int, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class Geometry:
    """What lets a pointer be subscripted. A size is None where it is not known."""

    sizes: tuple["Kind | None", ...]
    strides: tuple[ast.expr, ...]

    @functools.cached_property
    def _key(self) -> tuple[str, ...]:
        return tuple(map(ast.dump, self.strides))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Geometry) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True)
class Kind:
    """Each field's default claims nothing, but for `tile`. Numbers hold in every lane."""

    tile: bool = False  # it may have dimensions
    dtype: str | None = None  # the text of its dtype, or of what it points at
    dims: Shape = None  # of a tile
    types: Types = ANY
    value: Any = ...

    # Of whole numbers.
    low: float = -math.inf
    high: float = math.inf
    multiple: int = 1
    equals: Monomial | None = None
    below: Monomial | None = None  # and it is not negative
    is_wide: bool = False  # it is as wide as offsets, where their width is left open

    is_optional: bool = False  # it is a number, or else None
    holds: Types = ANY  # the dtypes that it names, or points at
    inputs: frozenset[str] = frozenset()  # read-only tensors that it may point into
    tensor: Geometry | None = None
    parts: tuple["Kind", ...] | None = None  # of a tuple

    text: str | None = None  # of a constexpr, meaning the same in every function
    constexpr: ast.expr | None = None  # its equal, for where Triton demands one
    as_one: "Kind | None" = None  # once Triton takes arguments of 1 for constexprs

    @property
    def shape(self) -> Shape:
        return self.dims if self.tile else ()

    @property
    def whole(self) -> bool:
        return self.types <= WHOLE

    @property
    def is_constexpr(self) -> bool:
        return self.types <= dtypes.CONSTEXPR

    @property
    def is_run_time(self) -> bool:
        return self.types <= dtypes.RUN_TIME

    @property
    def truth(self) -> bool | None:
        if self.value is not ...:
            return bool(self.value)
        if self.whole and (self.low > 0 or self.high < 0 or self.low == self.high):
            return self.low != 0 or self.high != 0
        return None

    @property
    def monomial(self) -> Monomial | None:
        return (self.value, ()) if type(self.value) is int else self.equals

    @functools.cached_property
    def cases(self) -> frozenset[tuple[str, Types]]:
        """Each of its types, with what that becomes as a tensor."""
        return frozenset(
            (it, dtypes.literal_types(it, self.low, self.high)) for it in self.types
        )

    @functools.cached_property
    def as_tensor(self) -> Types:
        """Its types, once Triton has made tensors of Python numbers."""
        return frozenset().union(*(it for _, it in self.cases))

    def shaped(self, shape: Shape) -> "Kind":
        if shape == self.shape:
            return self
        return replace(self, tile=shape != (), dims=shape or None)


UNKNOWN = Kind(tile=True)


def ranged(
    types: Types, low: float = -math.inf, high: float = math.inf, multiple: int = 1
) -> Kind:
    """A scalar of these types, within this range if they are whole."""
    if not types <= WHOLE:
        return Kind(types=types)
    least, most = dtypes.limits(types)
    low, high = max(low, least), min(high, most)
    if low != high or ("int" in types and "bool" in types):
        return Kind(types=types, low=low, high=high, multiple=multiple)
    value = bool(low) if types <= dtypes.TRUTHS else int(low)
    return Kind(types=types, value=value, low=low, high=high, multiple=abs(int(low)))


def promoted(kind: Kind, *operands: Kind) -> Kind:
    """Of an operation's result, which is no narrower than any operand."""
    if kind.whole and any(it.is_wide for it in operands):
        return replace(kind, is_wide=True)
    return kind


def of_value(value: Any, dtype: str | None = None) -> Kind:
    """A Python value, or with `dtype` a run-time scalar."""
    if isinstance(value, int):
        return ranged(only(dtype or type(value).__name__), value, value)
    if isinstance(value, float):
        types = only(dtype or "float")
        if math.isnan(value) or repr(value) == "-0.0":  # which == cannot tell apart
            return Kind(types=types, low=0.0, high=0.0)
        return Kind(types=types, value=value, low=value, high=value)
    if isinstance(value, ElementType):
        held = only(repr(value).removeprefix("tl."))
        return Kind(types=only(OTHER), value=value, holds=held, text=repr(value))
    return Kind(types=only(OTHER), value=value, is_optional=value is None)


def stored(kind: Kind) -> Kind:
    """In a kernel's variable, where a Python number has become a tensor."""
    if kind.parts is not None:
        return replace(kind, parts=tuple(map(stored, kind.parts)))
    if kind.as_one is None and not kind.types & dtypes.NUMBERS:
        return kind
    return replace(kind, types=kind.as_tensor, text=None, as_one=None)


def general(kind: Kind) -> Kind:
    """Without what is known of its numbers."""
    low, high = dtypes.limits(kind.types)
    if kind.types & dtypes.NUMBERS and not kind.types <= dtypes.TRUTHS:
        low, high = -math.inf, math.inf
    facts: dict[str, Any] = dict.fromkeys(("equals", "below", "text", "constexpr"))
    parts = kind.parts and tuple(map(general, kind.parts))
    return replace(
        kind, value=..., low=low, high=high, multiple=1, parts=parts, **facts
    )


def either(a: Kind, b: Kind) -> Kind:
    """Of a value that is one of two."""
    if a is b:
        return a
    alike = ("dtype", "equals", "below", "tensor", "text", "constexpr")
    shared: dict[str, Any] = {
        it: getattr(a, it) for it in alike if getattr(a, it) == getattr(b, it)
    }
    if a.parts is not None and b.parts is not None and len(a.parts) == len(b.parts):
        shared["parts"] = tuple(map(either, a.parts, b.parts))
    if a.as_one or b.as_one:
        shared["as_one"] = either(a.as_one or b.as_one or a, b.as_one or a.as_one or b)
    if type(a.value) is type(b.value) and a.value == b.value:
        shared["value"] = a.value
    held = [it.holds for it in (a, b) if it.value is not None]
    numbers = [it for it in (a, b) if it.value is not None] or [a]
    optional = [it.is_optional for it in (a, b) if OTHER in it.types]
    return Kind(
        types=a.types | b.types,
        is_optional=bool(optional) and all(optional),
        is_wide=a.is_wide and b.is_wide,
        low=min(it.low for it in numbers),
        high=max(it.high for it in numbers),
        multiple=math.gcd(a.multiple, b.multiple) if a.whole and b.whole else 1,
        holds=frozenset().union(*held) or ANY,
        inputs=a.inputs | b.inputs,
        **shared,
    ).shaped(shapes.either(a.shape, b.shape))
