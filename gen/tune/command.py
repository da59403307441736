"""`kernfit tune`: compiles candidates on all cores, and times them one at a time."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernfit import records, writer
from kernfit.config import Config
from kernfit.console import progress, show, warn
from kernfit.errors import UserError
from kernfit.listing import table
from kernfit.package import build_package, cores
from kernfit.tune import candidates
from kernfit.tune.candidates import Candidate, Measurement, sample_cases
from kernfit.tune.search import Knobs, Search, is_better
from kernfit.variants import Variant
from kernfit.workers import Crash, Pool, require_gpu

TOGETHER = 4  # variants whose candidates compile side by side
SECONDS_A_VARIANT = 18.0
LONGEST_COMPILE = 60.0


class Tuner:
    def __init__(
        self, config: Config, package: Path, compilers: Pool, timer: Pool
    ) -> None:
        self.config, self.package, self.compilers, self.timer = (
            config,
            package,
            compilers,
            timer,
        )
        self.deadline = math.inf
        list(compilers.map(candidates.describe_card, [package] * compilers.size))
        ((_, card),) = timer.map(candidates.describe_card, [package])
        if isinstance(card, Crash):
            raise UserError(f"the GPU cannot be used: {card.reason}")
        self.card: dict[str, Any] = card

    def path(self, variant: Variant) -> Path:
        return records.path_of(
            self.config.path.parent, self.card["architecture"], variant.source
        )

    def record(self, variant: Variant) -> dict[str, Any]:
        """The variant's record, unless the template or the samples have changed."""
        record = records.read_records(self.path(variant)).get(variant.name, {})
        expected = records.template_hash(variant.source), _samples(variant)
        return (
            record
            if (record.get("template"), record.get("samples")) == expected
            else {}
        )

    def start(self, variant: Variant) -> Search:
        record = records.read_records(self.path(variant)).get(
            variant.name, {"knobs": {}}
        )
        return Search(
            variant, records.usable_knobs(variant, record), self.card["processors"]
        )

    def run(self, searches: Sequence[Search], seconds: float) -> None:
        """Rounds, for as long as another is likely to end in time."""
        end, last = min(time.monotonic() + seconds, self.deadline), 0.0
        while (
            live := [it for it in searches if not it.settled]
        ) and time.monotonic() + last * 0.7 < end:
            began = time.monotonic()
            self._round(
                live,
                max(
                    8,
                    (
                        self.compilers.size
                        if len(live) < 3
                        else self.compilers.size * 3 // 4
                    ),
                ),
            )
            last = time.monotonic() - began

    def _map(
        self,
        pool: Pool,
        function: Callable[[Candidate], Any],
        work: Sequence[tuple[Search, Knobs]],
    ) -> list[tuple[Search, Knobs, Any]]:
        """In the order given, without what the budget cut off."""
        jobs = [
            Candidate(self.config.path, self.package, s.variant.label, k)
            for s, k in work
        ]
        done = dict(pool.map(function, jobs, LONGEST_COMPILE, self.deadline))
        return [
            (*item, done[job])
            for item, job in zip(work, jobs, strict=True)
            if job in done
        ]

    def _round(self, searches: Sequence[Search], width: int) -> None:
        ideas = [
            (search, knobs)
            for search in searches
            for knobs in itertools.islice(dict.fromkeys(search.proposals()), 3 * width)
        ]
        work: list[tuple[Search, Knobs]] = []
        for search, knobs, identity in self._map(
            self.compilers, candidates.identify, ideas
        ):
            if isinstance(identity, Crash):
                search.proposed.add(knobs)
                search.results[knobs] = Measurement(problem=identity.reason)
            elif sum(it[0] is search for it in work) < width:
                if search.is_new(knobs, identity):
                    work.append((search, knobs))
                elif knobs == search.best:
                    search.best = search.identities[identity]

        built = []
        for search, knobs, problem in self._map(
            self.compilers, candidates.precompile, work
        ):
            if problem:
                search.results[knobs] = Measurement(
                    problem=getattr(problem, "reason", problem)
                )
            else:
                built.append((search, knobs))
        self._measure(built)
        for search in searches:
            if {(), search.best} <= search.results.keys():
                self._decide(search)

    def _measure(self, work: Sequence[tuple[Search, Knobs]]) -> int:
        measured = self._map(self.timer, candidates.measure, work)
        for search, knobs, it in measured:
            search.results[knobs] = (
                Measurement(problem=it.reason) if isinstance(it, Crash) else it
            )
        return len(measured)

    def _decide(self, search: Search) -> None:
        """A challenger has to win twice. The record is saved after every round."""
        results, challenger = search.results, search.challenger()
        if (
            challenger is not None
            and self._measure([(search, search.best), (search, challenger)]) == 2
        ):
            if is_better(results[challenger], results[search.best]):
                search.best = challenger
        elif challenger is None:
            search.settled = len(results) > 2 * len(search.knobs) + 16 or not any(
                True for _ in search.proposals()
            )
        best, untuned = results[search.best], results[()]
        if best.problem:
            return
        record = {
            "card": self.card["card"],
            "triton": self.card["triton"],
            "template": records.template_hash(search.variant.source),
            "samples": _samples(search.variant),
            "knobs": dict(search.best),
            "microseconds": round(best.time, 1),
            "untuned_microseconds": None if untuned.problem else round(untuned.time, 1),
            "error": float(f"{best.error:.1e}"),
            "finished": search.settled,
        }
        records.save_record(self.path(search.variant), search.variant.name, record)


def _samples(variant: Variant) -> list[str]:
    return [
        it.describe(variant.assumptions).removesuffix("dense").rstrip(", ")
        for it in sample_cases(variant)
    ]


def scratch_package(config: Config, folder: Path) -> None:
    """The generic variants alone, to which candidates are added."""
    bare = {source: variants[-1:] for source, variants in config.variants.items()}
    writer.apply(
        writer.compare(build_package(replace(config, variants=bare), []), folder),
        folder,
    )


def tune(
    config: Config, families: Sequence[str], budget: float | None, again: bool
) -> bool:
    """Says whether every variant that was tried has a correct choice."""
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    variants = [
        it for it in config.select(families) if it.dispatched and not it.generic
    ]
    require_gpu("tune")
    if not variants:
        show("nothing to tune: the config requests no specialized variant")
        return True
    searches: list[Search] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Pool(min(cores(), 16)) as compilers,
        Pool(1) as timer,
    ):
        compilers.warm()
        timer.warm()
        scratch_package(config, Path(folder))
        tuner = Tuner(config, Path(folder), compilers, timer)
        tuner.deadline = deadline
        waiting = [
            it for it in variants if again or not tuner.record(it).get("finished")
        ]
        waiting.sort(key=lambda it: bool(tuner.record(it)))
        with progress("tuning", len(waiting)) as advance:
            while waiting and (left := deadline - time.monotonic()) > 0:
                share = min(
                    SECONDS_A_VARIANT * max(1, 16 / compilers.size), left / len(waiting)
                )
                batch = [tuner.start(it) for it in waiting[:TOGETHER]]
                del waiting[:TOGETHER]
                tuner.run(batch, share * len(batch))
                searches += batch
                for search in batch:
                    advance(f"{search.variant.label}: {len(search.results)} candidates")
    passed = _report(searches)
    if unfinished := sum(not tuner.record(it).get("finished") for it in variants):
        show(
            f"{unfinished} of {len(variants)} searches are unfinished; run it again to resume"
        )
    show("`kernfit gen` applies the records")
    return passed


def _report(searches: Sequence[Search]) -> bool:
    summary = table("variant", "untuned µs", "tuned µs", "tried", "discarded", "knobs")
    passed = True
    for search in searches:
        if not {(), search.best} <= search.results.keys():
            continue
        untuned, best = search.results[()], search.results[search.best]
        if untuned.problem:
            warn(f"{search.variant.label} as it stands: {untuned.problem}")
        passed &= not best.problem
        summary.add_row(
            search.variant.label,
            *(f"{it.time:.1f}" for it in (untuned, best)),
            str(len(search.results)),
            str(sum(bool(it.problem) for it in search.results.values())),
            ", ".join(f"{name}={value}" for name, value in search.best),
        )
    show(summary)
    return passed
