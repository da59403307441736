"""What is known at one point of a function."""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from kernfit.specialize.kinds.dtypes import POINTER, RUN_TIME, only
from kernfit.specialize.kinds.kind import UNKNOWN, Geometry, Kind
from kernfit.specialize.kinds.spelling import bare, having, kind_of, text_of
from kernfit.specialize.nodes import MARK, integer, name
from kernfit.templates._shared.assumptions import AtMost, MultipleOf


@dataclass(frozen=True)
class TensorRef:
    """A declared tensor."""

    pointer: str
    sizes: tuple[ast.expr, ...]
    strides: tuple[ast.expr, ...]
    dtype: ast.expr
    writable: bool = True
    aligned: bool = True

    @functools.cached_property
    def kind(self) -> Kind:
        return Kind(
            dtype=text_of(self.dtype),
            types=only(POINTER),
            multiple=16 if self.aligned else 1,
            holds=kind_of(self.dtype).holds & RUN_TIME,
            inputs=frozenset() if self.writable else frozenset([self.pointer]),
            tensor=Geometry(tuple(map(kind_of, self.sizes)), self.strides),
        )


@dataclass
class Notes:
    """What all the functions of one variant share."""

    line: int = 0  # of the statement that is being folded
    declared: frozenset[str] = frozenset()
    warnings: dict[tuple[int, str], None] = field(default_factory=dict)
    views: dict[str, str] = field(default_factory=dict)  # the pointer that each narrows
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def fresh(self, spelled: str = "") -> str:
        """A variable that is no other."""
        return f"{spelled}{MARK}{next(self.numbers)}"


@dataclass
class Scope:
    """A name means what `bound` puts in its place, else the function's own variable, else
    a declared value, else what `outer` gives.

    An own variable is its name with the function's `mark`, so that no assignment touches
    another function's. `kinds` is by variable. `resolve` gets the first look at each call.
    """

    bound: dict[str, ast.expr]
    tensors: dict[str, TensorRef]
    limits: Mapping[str, MultipleOf | AtMost]
    index_bits: int
    kinds: dict[str, Kind] = field(default_factory=dict)
    in_kernel: bool = False
    resolve: Callable[[ast.Call, "Scope"], ast.expr | None] = lambda *_: None
    outer: Callable[[str], ast.expr | None] = lambda _: None
    on_host: Callable[[str, ast.expr], ast.expr] = lambda _, value: value
    mark: str = ""
    own: frozenset[str] = frozenset()  # the names that the function assigns anywhere
    ended: frozenset[str] = frozenset()  # masks that were set in a block that is over
    truths: Mapping[str, bool] = field(
        default_factory=dict
    )  # of enclosing branches' tests
    grid: Kind = UNKNOWN
    notes: Notes = field(default_factory=Notes)
    # The dtype of offsets, where one text serves both widths. All else is as for 64 bits.
    index_type: ast.expr | None = None

    def fork(self) -> "Scope":
        return replace(self, bound=dict(self.bound), kinds=dict(self.kinds))

    def lookup(self, identifier: str) -> ast.expr | None:
        variable = identifier + self.mark
        if (value := self.bound.get(identifier)) is not None:
            if isinstance(value, ast.Name) and variable in self.kinds:
                return having(name(value.id), self._through(value, variable))
            return value
        for it in (variable, identifier):
            if (kind := self.kinds.get(it)) is not None:
                node = having(name(it), kind)
                return (bare(node) or node) if kind.is_constexpr else node
        if tensor := self.tensors.get(identifier):
            return having(name(tensor.pointer), tensor.kind)
        return self.outer(identifier)

    def _through(self, alias: ast.Name, variable: str) -> Kind:
        """An alias is what it was copied from, seen as the variable's tensor."""
        kind, own = kind_of(alias), self.kinds[variable]
        return kind if kind.tensor is own.tensor else replace(kind, tensor=own.tensor)

    def has_mask(self, identifier: str) -> bool:
        is_set = identifier in self.bound or identifier + self.mark in self.kinds
        return is_set and identifier not in self.ended

    def forget(self, names: Iterable[str]) -> None:
        """These names change, so neither they nor their aliases stand for anything."""
        changed = {it: it + self.mark for it in names}
        variables = set(changed.values())
        for key, value in list(self.bound.items()):
            if key in changed or getattr(value, "id", None) in variables:
                del self.bound[key]

    def ceiling(self, node: ast.expr) -> int | None:
        limit = self.limits.get(getattr(node, "id", ""))
        return limit.n if isinstance(limit, AtMost) else integer(bare(node) or node)

    def kind(self, node: ast.expr) -> Kind:
        return kind_of(node)
