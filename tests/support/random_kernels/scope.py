"""What a random program may use at one place."""

import copy
import itertools
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

SCALAR, ROW, TILE = SHAPES = range(3)  # each broadcasts to the later ones
EXTENTS = {SCALAR: "[]", ROW: "[BLOCK]", TILE: "[2, BLOCK]"}


class Value(NamedTuple):
    kind: str
    shape: int
    dtype: str | None = None  # given for a variable that may be assigned again


class Bound(NamedTuple):
    """An extent that indices stay below: a size, less the start of a view."""

    size: str
    start: str | None = None

    def __str__(self):
        return f"({self.size} - {self.start})" if self.start else self.size


class Tensor(NamedTuple):
    bounds: tuple[Bound, ...]
    dtype: str
    writable: bool = False

    @property
    def kind(self):
        return "int" if self.dtype == "int32" else "float"


class Index(NamedTuple):
    bound: Bound
    shape: int
    masked: bool


class Helper(NamedTuple):
    """A parameter is a `Value`, an index's `Bound`, or the text of its default."""

    parameters: dict[str, Value | Bound | str]
    results: tuple[Value, ...]
    pure: bool


@dataclass
class Scope:
    random: Random
    values: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, None] = field(default_factory=dict)  # positive and small
    tensors: dict[str, Tensor] = field(default_factory=dict)
    indices: dict[str, Index] = field(default_factory=dict)
    helpers: dict[str, Helper] = field(default_factory=dict)
    aliases: dict[str, None] = field(default_factory=dict)  # may be assigned again
    numbers: itertools.count = field(default_factory=itertools.count)
    pure: bool = False
    may_return: bool = False
    depth: int = 0

    def inner(self, **changes):
        scope = copy.copy(self)
        tables = {k: dict(it) for k, it in vars(self).items() if type(it) is dict}
        vars(scope).update(tables, **changes)
        return scope

    def hide(self, name):
        for table in (self.values, self.constants, self.sizes, self.tensors):
            table.pop(name, None)

    def fresh(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def pick(self, choices):
        choices = list(choices)
        return self.random.choice(choices) if choices else None

    def chance(self, probability):
        return self.random.random() < probability

    def sees(self, bound):
        return bound.size.isdigit() or bound.size in self.sizes
