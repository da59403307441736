"""Sorts the calls that a script made into kinds, and writes an entry for each."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kernfit.capture import inferring
from kernfit.config.appending import Table, nested
from kernfit.config.entries import Entry
from kernfit.config.naming import free_title, own_words
from kernfit.config.reader import Config
from kernfit.config.spelling import SHORT_DTYPES
from kernfit.config.variants import Variant, implies, known_values
from kernfit.errors import UserError
from kernfit.family.loading import Source
from kernfit.spec import DYNAMIC, Dtype, Family, Input, Size
from kernfit.specialize.nodes import integer
from kernfit.templates._shared.assumptions import Facts, broken

T = TypeVar("T")

# A size or a layout with more values than this is one that varies. The sizes of a
# weight tell layers apart, of which a model may have many.
FEW, FEW_WEIGHTS = 3, 16
FAR_SMALLER = 16  # a call this many times smaller than the largest is a second sample


@dataclass(frozen=True)
class Call:
    facts: Facts
    backward: bool = False


@dataclass(frozen=True)
class Kind:
    """`variants` are what `table` reads back as: forward, then backward if seen."""

    source: Source
    calls: Sequence[Call]
    table: Table
    variants: Sequence[Variant]

    def is_in(self, config: Config) -> bool:
        """Whether each call has a variant there that fixes all that this one would."""
        there = [
            it
            for it in config.select()
            if it.source.folder.name == self.source.name
            and it.dispatched
            and not it.generic
            and implies(it.assumptions, self.variants[0].assumptions)
        ]
        return all(_is_served(call, there) for call in self.calls)


def kinds_of(source: Source, calls: Sequence[Call]) -> Iterator[Kind]:
    """In an order that does not depend on the order of the calls."""
    family = source.spec
    calls = sorted(calls, key=lambda it: (it.backward, repr(sorted(it.facts.items()))))
    discrete = [name for name, it in family.axes.items() if it.choices]
    steady = [it.name for it in family.all(Size) if not (it.choices or it.varies)]
    for alike in _parted(calls, lambda it: tuple(map(it.facts.get, discrete))):
        facts = alike[0].facts
        flags = {name: facts[name] for name in discrete if name in facts}
        for size in family.all(Size):
            # A batch with a fixed default stands for a dimension that calls may lack.
            if size.varies and {it.facts.get(size.name) for it in alike} == {
                size.default
            }:
                flags[size.name] = size.default
        present = [name for name in steady if name in facts]
        for fixed, sized in _by_size(family, alike, present, flags):
            bound = known_values(family, fixed).bound
            sizes = {k: n for k, it in bound.items() if (n := integer(it)) is not None}
            for group in _by_layout(family, sized, sizes):
                table = _table(family, group, fixed, sizes)
                yield Kind(source, group, table, _read_back(source, table, group))


def named(kinds: Sequence[Kind], stem: str, config: Config) -> list[Kind]:
    """For the program, and for the words in which a family's variants differ."""
    result = []
    for new in _parted(kinds, lambda it: it.source):
        source = new[0].source
        if "name" in source.spec.axes:
            result += new
            continue
        held = [it for it in config.select() if it.source.folder.name == source.name]
        taken = {it.name for it in held}
        variants = [it.variants[0] for it in new] + [it for it in held if it.title]
        for kind, words in zip(new, own_words(variants), strict=False):
            taken.add(title := free_title(stem, words, taken))
            table = {("name",): title, **kind.table}
            result.append(
                Kind(source, kind.calls, table, _read_back(source, table, kind.calls))
            )
    return result


def _parted(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts: dict[Hashable, list[T]] = {}
    for it in items:
        parts.setdefault(key(it), []).append(it)
    return list(parts.values())


def _by_size(
    family: Family, calls: list[Call], left: Sequence[str], fixed: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], list[Call]]]:
    """Split by the size with the fewest values, for as long as one has few."""
    steady = {it.name for it in family.all(Size) if not it.varies}
    weights = {d for it in family.all(Input) if steady >= set(it.dims) for d in it.dims}
    values = {name: {it.facts[name] for it in calls} for name in left}
    few = [
        name
        for name in left
        if len(values[name]) <= (FEW_WEIGHTS if name in weights else FEW)
    ]
    if not few:
        yield fixed, calls
        return
    name = min(few, key=lambda it: len(values[it]))
    for value in sorted(values[name]):
        yield from _by_size(
            family,
            [it for it in calls if it.facts[name] == value],
            [it for it in left if it != name],
            fixed | {name: value} if value else fixed,  # no entry can fix a size at 0
        )


def _by_layout(
    family: Family, calls: list[Call], sizes: Mapping[str, int]
) -> Iterator[list[Call]]:
    """Calls that share a formula for each stride, or only an order if formulas are many."""

    def agreed(a: dict[object, object], b: dict[object, object]) -> Any:
        return a | b if all(a[it] == b[it] for it in a.keys() & b.keys()) else None

    def shared(a: inferring.Readings, b: inferring.Readings) -> Any:
        both = inferring.common(a, b)
        return both if all(both.values()) else None

    for group in _gathered(calls, lambda it: inferring.arrangement(family, it), agreed):
        exact = _gathered(
            group, lambda it: inferring.readings(family, it, sizes), shared, FEW
        )
        padded: list[Call] = []
        for part in exact or [group]:
            if inferring.is_padded(family, [it.facts for it in part], sizes):
                padded += part
            else:
                yield part
        if padded:
            yield padded


def _gathered(
    calls: list[Call],
    read: Callable[[Facts], T],
    join: Callable[[T, T], T | None],
    most: float = math.inf,
) -> list[list[Call]]:
    """Each call in the first group that it can join. Nothing, if that takes over `most`.

    Calls with a size of 1 lack its stride and suit several groups, so they come last.
    """
    traits: list[T] = []
    groups: list[list[Call]] = []
    for call in sorted(calls, key=lambda it: -sum("_stride_" in k for k in it.facts)):
        own = read(call.facts)
        for index, theirs in enumerate(traits):
            if (joined := join(theirs, own)) is not None:
                traits[index] = joined
                groups[index].append(call)
                break
        else:
            traits.append(own)
            groups.append([call])
        if len(groups) > most:
            return []
    return groups


def _table(
    family: Family,
    calls: Sequence[Call],
    fixed: Mapping[str, Any],
    sizes: Mapping[str, int],
) -> Table:
    facts = [it.facts for it in calls]
    table: dict[tuple[str, ...], Any] = {}
    for name, axis in family.axes.items():
        value, default = fixed.get(name, DYNAMIC), axis.default
        if isinstance(axis, Dtype):
            default = fixed.get(axis.default, default)
        if name in facts[0] and value != default:
            value = SHORT_DTYPES[value] if isinstance(axis, Dtype) else value
            table[name,] = "none" if value is None else value
    table |= inferring.memory_keys(family, facts, sizes)
    if any(it["index_bits"] == 64 for it in facts):
        table["index_bits",] = 64
    if any(it.backward for it in calls):
        table["backward",] = True
    names = [it for it in family.axes if it in facts[0] and it not in fixed]
    if samples := _samples([{name: it[name] for name in names} for it in facts]):
        table["sample",] = samples if len(samples) > 1 else samples[0]
    return table


def _samples(seen: Sequence[dict[str, int]]) -> list[dict[str, int]]:
    def volume(sizes: dict[str, int]) -> int:
        return math.prod(sizes.values())

    ordered = sorted((it for it in seen if it and volume(it)), key=volume)
    if ordered and volume(ordered[0]) * FAR_SMALLER <= volume(ordered[-1]):
        return [ordered[-1], ordered[0]]
    return ordered[-1:]


def _read_back(source: Source, table: Table, calls: Sequence[Call]) -> list[Variant]:
    entry = Entry(source, nested(table), f"captured [[{source.name}]]")
    variants = list(entry.variants())
    for call in calls:
        if not _is_served(call, variants):
            facts = ", ".join(broken(variants[0].assumptions, call.facts))
            raise UserError(f"{source.name}: no entry describes a call's {facts}")
    return variants


def _is_served(call: Call, variants: Iterable[Variant]) -> bool:
    return any(
        it.source.is_backward == call.backward
        and not broken(it.assumptions, call.facts)
        for it in variants
    )
