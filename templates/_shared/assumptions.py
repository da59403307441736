"""What a variant can assume about a call: the guard and its words, in one place.

A call is a mapping of facts: each axis by name, `<tensor>_stride_<size>`,
`<tensor>_aligned` and `index_bits`. A fact that cannot matter is left out (the stride
of a dimension of size 1, all about an absent tensor), and satisfies any assumption.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class MultipleOf:
    n: int

    def holds(self, value: int, facts: Facts) -> bool:
        return value > 0 and value % self.n == 0

    def __str__(self) -> str:
        return f"a multiple of {self.n}"


@dataclass(frozen=True)
class AtMost:
    n: int

    def holds(self, value: int, facts: Facts) -> bool:
        return value <= self.n

    def __str__(self) -> str:
        return f"at most {self.n}"


@dataclass(frozen=True)
class Product:
    """A stride that is `n` times some dynamic sizes."""

    n: int
    sizes: tuple[str, ...]

    def value(self, facts: Facts) -> int:
        product: int = self.n
        for size in self.sizes:
            product *= facts.get(size, 1)
        return product

    def holds(self, value: int, facts: Facts) -> bool:
        return value == self.value(facts)

    def __str__(self) -> str:
        return " * ".join(self.sizes if self.n == 1 else (*self.sizes, str(self.n)))


Loose = MultipleOf | AtMost | Product
Assumption = Loose | bool | int | str | None
_LOOSE = frozenset(get_args(Loose))  # quicker to ask than `isinstance`


def violations(assumptions: Mapping[str, Assumption], facts: Facts) -> Iterator[str]:
    """The facts of a call that go against these assumptions."""
    for fact, it in assumptions.items():
        if fact in facts:
            if type(it) in _LOOSE:
                if not it.holds(facts[fact], facts):  # type: ignore[union-attr]
                    yield fact
            elif facts[fact] != it:
                yield fact


def broken(assumptions: Mapping[str, Assumption], facts: Facts) -> list[str]:
    return list(violations(assumptions, facts))


def holds(fact: str, assumption: Assumption, facts: Facts) -> bool:
    return not any(violations({fact: assumption}, facts))


def filled(message: str, values: Facts) -> str:
    """A rule's message, with a value for each `{axis}` or `{axis!r}`."""
    return re.sub(
        r"\{(\w+)(?:!r)?\}",
        lambda it: it[0].format_map(values) if it[1] in values else it[0],
        message,
    )


def complaint(fact: str, assumption: Assumption, facts: Facts) -> str:
    """Why one guard fails, in words."""
    if fact == "index_bits":
        return "offsets need 64 bits, not 32"
    if fact.endswith("_aligned"):
        return f"{fact.removesuffix('_aligned')} is not aligned to 16 bytes"
    tensor, is_stride, dim = fact.partition("_stride_")
    subject = f"the stride of {tensor} along {dim}" if is_stride else fact
    expected = str(assumption)
    if isinstance(assumption, Product):
        expected += f" = {assumption.value(facts)}"
    return f"{subject} is {facts[fact]}, not {expected}"
