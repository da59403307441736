"""Chooses calls that satisfy a variant: a value for each axis, and a way to lie in memory."""

import functools
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernfit.config.variants import Assumptions, Variant
from kernfit.errors import UserError, at
from kernfit.spec import (
    Axis,
    Derived,
    Dtype,
    Family,
    Given,
    Rule,
    Scalar,
    Size,
    Slots,
    State,
    Switch,
    Tensor,
)
from kernfit.templates._shared import arithmetic
from kernfit.templates._shared.assumptions import (
    AtMost,
    Loose,
    MultipleOf,
    Product,
    filled,
)

Values = dict[str, Any]
STYLES = ("gaps", "dense", "permuted")
_NAMES = vars(arithmetic) | {it: it for it in arithmetic.ITEMSIZES}


@dataclass(frozen=True)
class Case:
    """`style` is for the strides and alignments that are left open.

    `subset` seeds a choice of the gradients to ask for and to pass; 0 is all of them.
    `hard` names one of the reference's `HARD_SAMPLES`.
    """

    values: Mapping[str, Any]
    style: str = "dense"
    subset: int = 0
    hard: str = ""

    def describe(self, assumptions: Assumptions) -> str:
        free = (
            it for it in self.values.items() if assumptions.get(it[0], ...) != it[1]
        )
        words = [*(f"{name}={value}" for name, value in free), self.style, self.hard]
        return ", ".join(filter(None, words))


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
    """One of a family's own expressions. No config text reaches here."""
    return eval(_compiled(expression), _NAMES, dict(values))


@functools.cache
def _compiled(expression: str) -> Any:
    return compile(expression.strip(), "<family>", "eval")


def is_valid(family: Family, values: Mapping[str, Any]) -> bool:
    if not all(evaluate(rule.expression, values) for rule in family.all(Rule)):
        return False
    # A call with a state has no gradients.
    states = family.all(State) if family.all(Given) else []
    known = completed(family, values) if states else {}
    return not any(known[it.when or ""] for it in states)


def completed(family: Family, values: Mapping[str, Any]) -> Values:
    """With the scalars and the derived values. Switches are off unless given."""
    result: Values = {it.name: False for it in family.all(Switch)}
    result |= {it.name: it.default for it in family.all(Scalar)} | dict(values)
    for derived in family.all(Derived):
        result.setdefault(derived.name, False)  # some narrow a switch of their name
        result[derived.name] = evaluate(derived.expression, result)
    return result


def strides_for(
    tensor: Tensor, values: Mapping[str, Any], assumptions: Assumptions, style: str
) -> list[int]:
    """The assumed strides, and the open ones laid out around them."""
    strides, multiples = {}, {}
    for dim in tensor.dims:
        assumed = assumptions.get(f"{tensor.name}_stride_{dim}")
        if isinstance(assumed, int | Product):
            strides[dim] = (
                assumed if isinstance(assumed, int) else assumed.value(values)
            )
        else:
            multiples[dim] = assumed.n if isinstance(assumed, MultipleOf) else 1
    for dim in multiples if style == "permuted" else reversed(multiples):
        extent = 1 + sum(max(values[it] - 1, 0) * step for it, step in strides.items())
        extent += style == "gaps"
        strides[dim] = extent + -extent % multiples[dim]
    return [strides[dim] for dim in tensor.dims]


def options(axis: Axis, assumptions: Assumptions) -> Sequence[Any]:
    """The values to try for one axis."""
    assumed = assumptions.get(axis.name, ...)
    if assumed is not ... and not isinstance(assumed, Loose):
        return [assumed]
    if axis.choices:
        return axis.choices
    assert isinstance(axis, Size)
    return list(dict.fromkeys(fitted(axis, it, assumptions) for it in axis.samples))


def fitted(axis: Size, size: int, assumptions: Assumptions) -> int:
    """The nearest size that the assumptions allow."""
    assumed = assumptions.get(axis.name)
    if isinstance(assumed, MultipleOf):
        count = arithmetic.cdiv(size, assumed.n)
        most = axis.maximum // assumed.n if axis.maximum else count
        return max(1, min(count, most)) * assumed.n
    if isinstance(assumed, AtMost):
        return min(size, assumed.n)
    return assumed if isinstance(assumed, int) else size


def nearest_valid(
    family: Family, assumptions: Assumptions, values: Values, keep: Sequence[str] = ()
) -> Values | None:
    """These values, with up to two open axes changed if a rule needs it."""
    free = [it for it in family.axes.values() if it.name not in keep]
    free.sort(key=lambda axis: bool(axis.choices))  # sizes give way first
    for count in range(3):
        for axes in itertools.combinations(free, count):
            for picked in itertools.product(*(options(it, assumptions) for it in axes)):
                changed = values | {
                    a.name: it for a, it in zip(axes, picked, strict=True)
                }
                if is_valid(family, changed):
                    return changed
    return None


def plain_cases(family: Family, assumptions: Assumptions) -> list[Case]:
    """Each sample size at least once, and each pair of open dtypes and flags."""
    table = {name: options(axis, assumptions) for name, axis in family.axes.items()}
    rows = list(_pairwise(family, assumptions))
    cases = []
    for index in range(max(len(rows), *map(len, table.values()))):
        row = rows[index % len(rows)]
        values = {name: it[index % len(it)] for name, it in table.items()} | row
        if valid := nearest_valid(family, assumptions, values, list(row)):
            cases.append(
                Case(
                    valid, STYLES[(index + index // 3) % len(STYLES)], index % 2 * index
                )
            )
    return cases


def _pairwise(family: Family, assumptions: Assumptions) -> Iterator[Values]:
    """A greedy covering: each row is the best of some seeded random ones."""
    table = {name: options(axis, assumptions) for name, axis in family.axes.items()}
    open_axes = [
        it for it, axis in family.axes.items() if axis.choices and len(table[it]) > 1
    ]
    chance = random.Random(0)
    pool: list[tuple[list[tuple[str, Any]], set[Any]]] = []
    for draw in range(6000 if open_axes else 0):
        if draw >= 600 and len(pool) >= 300:
            break
        values = {name: chance.choice(it) for name, it in table.items()}
        if is_valid(family, values):
            row = [(name, values[name]) for name in open_axes]
            pool.append((row, _pairs(family, row, values)))
    left = set().union(*(pairs for _, pairs in pool))
    if not left:
        yield {}
    while left:
        row, pairs = max(pool, key=lambda it: len(it[1] & left))
        left -= pairs
        yield dict(row)


def _pairs(family: Family, row: list[tuple[str, Any]], values: Values) -> set[Any]:
    """The dtype of a state or of slots decides one load and store. So it counts only
    where they are given, and pairs only with the first open axis."""
    pooling = [*family.all(State), *family.all(Slots)]
    own = {it.dtype for it in pooling}
    own -= {it.dtype for it in family.all(Tensor) if it not in pooling}
    known = completed(family, values) if own else {}
    given = {it.dtype for it in pooling if known.get(it.when or "", True)}
    rest = [it for it in row if it[0] not in (*own, *family.peripheral)]
    return {
        *itertools.combinations_with_replacement(rest, 2),
        *((it, it) for it in row if it[0] in family.peripheral),
        *((row[0], it) for it in row if it[0] in own & given),
    }


def size_cases(family: Family, assumptions: Assumptions, base: Case) -> Iterator[Case]:
    """Every combination of sample sizes, for the dtypes and flags of `base`."""
    sizes = [it for it in family.all(Size) if not it.choices]
    wider = (replace(it, samples=it.samples + it.reaches) for it in sizes)
    for picked in itertools.product(*(options(it, assumptions) for it in wider)):
        values = dict(base.values) | {
            a.name: it for a, it in zip(sizes, picked, strict=True)
        }
        if is_valid(family, values):
            yield Case(values, base.style)


def hard_case(
    family: Family,
    assumptions: Assumptions,
    base: Case,
    name: str,
    sizes: Mapping[str, int],
) -> Case:
    """`base` on a hard sample, at its sizes if the variant allows them."""
    values = dict(base.values) | {
        it.name: fitted(it, sizes[it.name], assumptions)
        for it in family.all(Size)
        if it.name in sizes
    }
    return Case(values if is_valid(family, values) else base.values, hard=name)


def typical_case(
    family: Family, assumptions: Assumptions, given: Mapping[str, Any]
) -> Case:
    """A call of a realistic size, with `given` values where the variant allows them."""
    values = {}
    for name, axis in family.axes.items():
        choices = options(axis, assumptions)
        if isinstance(axis, Size):
            values[name] = fitted(axis, given.get(name, axis.typical), assumptions)
        else:
            usual: object = "bfloat16" if isinstance(axis, Dtype) else ...
            if isinstance(axis, Dtype) and axis.default != "dynamic":
                usual = values.get(axis.default, axis.default)
            wanted = given.get(name, usual)
            values[name] = wanted if wanted in choices else choices[0]
    valid = nearest_valid(family, assumptions, values)
    if valid is None:
        raise UserError(
            f"{_unmet(family, values)}; give the entry a `sample` that does, or the "
            "family's sizes such `typical` values"
        )
    return Case(valid)


def why_no_case(family: Family, assumptions: Assumptions) -> str:
    values = {name: options(it, assumptions)[0] for name, it in family.axes.items()}
    return f"{_unmet(family, values)}; give the family's sizes `samples` that do"


def _unmet(family: Family, values: Values) -> str:
    rules = [it for it in family.all(Rule) if not evaluate(it.expression, values)]
    named = (f"`{it.expression}` ({filled(it.message, values)})" for it in rules)
    return f"no sample meets the rule {' and '.join(named)}"


def largest_cases(family: Family, assumptions: Assumptions) -> list[Case]:
    """The sizes that have a maximum at it, in each open dtype: the most shared memory."""
    limits = {it.name: it.maximum for it in family.all(Size) if it.maximum}
    return [
        typical_case(family, assumptions, limits | {axis.name: dtype})
        for axis in family.all(Dtype)[:1]
        for dtype in options(axis, assumptions)
    ]


def sample_cases(variant: Variant) -> list[Case]:
    family = variant.source.spec
    samples = variant.samples or [{}]
    with at(variant.label):
        return [typical_case(family, variant.assumptions, it) for it in samples]
