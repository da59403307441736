"""Which knobs to try next for one variant, and when a choice is better."""

import functools
import itertools
import operator
import random
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from kernfit.config.variants import Variant
from kernfit.emit.render import SHARED_MEMORY, fixed_knobs, host_scope
from kernfit.family.expressions import called
from kernfit.harness.cases import completed, evaluate, sample_cases, strides_for
from kernfit.spec import Knob, Tensor, Value, ceiling, known
from kernfit.templates._shared.arithmetic import ITEMSIZES
from kernfit.tune.candidates import Measurement

Knobs = tuple[tuple[str, Value], ...]
LEAST_GAIN = 0.015
MOST_LOSS = 0.05  # on any one sample


def is_better(new: Measurement, old: Measurement) -> bool:
    if new.problem or old.problem:
        return not new.problem
    margin = max(LEAST_GAIN, new.noise + old.noise)
    pairs = zip(new.times, old.times, strict=True)
    return new.time < old.time * (1 - margin) and all(
        a < b * (1 + MOST_LOSS) for a, b in pairs
    )


def _named(variant: Variant) -> dict[str, Any]:
    """What a heuristic can name, for the first sample. A tensor stands as its strides."""
    family, assumptions = variant.source.spec, variant.assumptions
    values = completed(family, sample_cases(variant)[0].values)
    for tensor in family.all(Tensor):
        strides = strides_for(tensor, values, assumptions, "dense")
        names = (f"{tensor.name}_stride_{it}" for it in tensor.dims)
        values |= {tensor.name: strides, **dict(zip(names, strides, strict=True))}
    return values | {
        "shared_memory": SHARED_MEMORY,
        "index_bits": assumptions.get("index_bits", 64),
        "generic": False,
        "known": known,
        "ceiling": ceiling,
        "stride": operator.getitem,
        "tl": SimpleNamespace(**{it: it for it in ITEMSIZES}),
    }


class Search:
    """A descent. A set of knobs holds just those that differ from the heuristics."""

    def __init__(
        self,
        variant: Variant,
        start: Mapping[str, Value],
        processors: int,
        cuda_capability: int = 0,
    ) -> None:
        self.variant = variant
        self.best: Knobs = tuple(sorted(start.items()))
        self.results: dict[Knobs, Measurement] = {}
        self.proposed: set[Knobs] = set()
        self.identities: dict[str, Knobs] = {}
        self.idle: set[str] = set()  # knobs that these samples' launches do not use
        self.settled = False
        self.effective = functools.cache(self._effective)
        family = variant.source.spec
        self.knobs = [
            it for it in family.all(Knob) if it.choices and it.name not in variant.knobs
        ]
        gpu = {"processors": processors, "cuda_capability": cuda_capability}
        self._values = _named(variant) | gpu | {"gluon_capability": cuda_capability}

    def _effective(self, knobs: Knobs) -> dict[str, Any]:
        values = dict(self._values)
        chosen = fixed_knobs(self.variant, host_scope(self.variant, dict(knobs))[0])
        for knob in self.variant.source.spec.all(Knob):
            rule = knob.heuristic
            usual = (
                evaluate(rule, values)
                if isinstance(rule, str)
                else called(rule, values)
            )
            values[knob.name] = chosen.get(knob.name, usual)
        return values

    @property
    def has_baseline(self) -> bool:
        """Whether both the heuristics and the present choice have been tried."""
        return {(), self.best} <= self.results.keys()

    def proposals(self) -> Iterator[Knobs]:
        """Untried sets, the most promising first."""
        for knobs in self._ideas():
            if knobs not in self.proposed:
                yield knobs

    def is_new(self, knobs: Knobs, identity: str) -> bool:
        """Whether these knobs launch anything that others did not."""
        self.proposed.add(knobs)
        twin = self.identities.setdefault(identity, knobs)
        changed = {name for name, _ in set(knobs) ^ set(twin)}
        if twin == self.best and len(changed) == 1:
            self.idle |= changed
        return twin == knobs

    def challenger(self) -> Knobs | None:
        """The fastest set that beats the present choice by more than the noise."""
        better = [
            k
            for k, it in self.results.items()
            if is_better(it, self.results[self.best])
        ]
        return min(
            better, key=lambda it: (self.results[it].time, len(it)), default=None
        )

    def _ideas(self) -> Iterator[Knobs]:
        yield from ((), self.best)
        quickest = sorted(self.results, key=lambda it: self.results[it].time)[:5]
        for count in (2, 3):
            for parents in itertools.combinations(quickest, count):
                yield self._changed(
                    [it for parent in reversed(parents) for it in parent]
                )

        current = self.effective(self.best)
        moves: dict[int, list[tuple[str, Value]]] = {}
        for knob in self.knobs:
            value = current[knob.name]
            here = knob.choices.index(value) if value in knob.choices else -1
            for index, choice in enumerate(knob.choices):
                if index != here:
                    moves.setdefault(min(abs(index - here), 2), []).append(
                        (knob.name, choice)
                    )
        yield from (self._changed([it]) for it in moves.get(1, []))
        yield from (self._changed([it]) for it in moves.get(2, []))
        near = [it for it in moves.get(1, []) if it[0] not in self.idle]
        pairs = [it for it in itertools.combinations(near, 2) if it[0][0] != it[1][0]]
        random.Random(0).shuffle(pairs)
        yield from (self._changed(list(it)) for it in pairs)

    def _changed(self, moves: list[tuple[str, Value]]) -> Knobs:
        knobs = dict(self.best) | dict(moves)
        for name in list(knobs):
            without = tuple(it for it in knobs.items() if it[0] != name)
            if self.effective(without)[name] == knobs[name]:
                del knobs[name]
        return tuple(sorted(knobs.items()))
