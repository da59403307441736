"""Runs searches in rounds: candidates compile on all cores, and are timed one at a time."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernfit.config import records
from kernfit.config.reader import Config
from kernfit.config.variants import Variant
from kernfit.emit.digests import kernels_digest
from kernfit.emit.render import render_variant
from kernfit.errors import UserError
from kernfit.harness.cases import sample_cases
from kernfit.harness.gpus import describe_gpu
from kernfit.harness.workers import Crash, Pool
from kernfit.spec import Value
from kernfit.tune import candidates
from kernfit.tune.candidates import Candidate, Measurement
from kernfit.tune.search import Knobs, Search, is_better

LONGEST_COMPILE = 60.0
FIRST_PACE = 1.5  # seconds a candidate on 16 cores, until a round has been timed

Work = Sequence[tuple[Search, Knobs]]


@dataclass
class Tuner:
    """`package` is the scratch package. All work stops when the clock is at `deadline`."""

    config: Config
    package: Path
    compilers: Pool
    timer: Pool
    deadline: float

    def __post_init__(self) -> None:
        everyone = [self.package] * self.compilers.size
        list(self.compilers.map(describe_gpu, everyone))
        ((_, gpu),) = self.timer.map(describe_gpu, [self.package])
        if isinstance(gpu, Crash):
            raise UserError(f"the GPU cannot be used: {gpu.reason}")
        self.gpu: dict[str, Any] = gpu
        self.slowness = max(1, 16 / self.compilers.size)
        self.pace = FIRST_PACE * self.slowness
        self._modules: dict[tuple[str, Knobs], str] = {}

    def record(self, variant: Variant) -> dict[str, Any]:
        """The variant's record, if it is known to be of these kernels and samples."""
        record = self._stored(variant)
        if "kernels" not in record or record.get("samples") != _samples(variant):
            return {}
        try:
            digest = self._digest(variant, records.usable_knobs(variant, record))
        except UserError:
            return {}  # its knobs no longer render, and a search replaces them
        return record if record["kernels"] == digest else {}

    def start(self, variant: Variant) -> Search:
        knobs = records.usable_knobs(variant, self._stored(variant))
        gpu = self.gpu["processors"], self.gpu["cuda_capability"]
        return Search(variant, knobs, *gpu)

    def run(self, searches: Sequence[Search], seconds: float) -> None:
        """Rounds, each of as many candidates as are likely to end in time."""
        end, last = min(time.monotonic() + seconds, self.deadline), 0.0
        while live := [it for it in searches if not it.settled]:
            began, size = time.monotonic(), self.compilers.size
            if began + last * 0.7 >= end:
                return
            affordable = int((end - began) / (self.pace * len(live)))
            most = max(8, size if len(live) < 3 else size * 3 // 4)
            # Two are the heuristics and the present choice.
            work = self._propose(live, max(2, min(affordable, most)))
            compiled = self._compile(work)
            for search in live:  # one at a time, as the timer keeps few references
                self._measure([it for it in compiled if it[0] is search])
                if search.has_baseline:
                    self._decide(search)
                    self._save(search)
            last = time.monotonic() - began
            if work:
                self.pace = (self.pace + last / len(work)) / 2

    def _path(self, variant: Variant) -> Path:
        project = self.config.path.parent
        return records.path_of(project, self.gpu["architecture"], variant.source)

    def _stored(self, variant: Variant) -> dict[str, Any]:
        stored = records.read_records(self._path(variant))
        return records.record_of(variant, stored) or {"knobs": {}}

    def _digest(self, variant: Variant, knobs: Mapping[str, Value]) -> str:
        """Of the modules that `gen` writes for a record with these knobs."""
        keys = [(variant.label, it) for it in ((), tuple(sorted(knobs.items())))]
        for key in keys:
            if key not in self._modules:
                self._modules[key] = render_variant(variant, dict(key[1]))
        return kernels_digest(*(self._modules[it] for it in dict.fromkeys(keys)))

    def _map(
        self, pool: Pool, function: Callable[[Candidate], Any], work: Work
    ) -> list[tuple[Search, Knobs, Any]]:
        """In the order given, without what the budget cut off."""
        jobs = [
            Candidate(self.config.path, self.package, search.variant.label, knobs)
            for search, knobs in work
        ]
        done = dict(pool.map(function, jobs, LONGEST_COMPILE, self.deadline))
        pairs = zip(work, jobs, strict=True)
        return [(*item, done[job]) for item, job in pairs if job in done]

    def _propose(self, searches: Sequence[Search], width: int) -> Work:
        """For each search, up to `width` sets of knobs that launch something new."""
        ideas = [
            (search, knobs)
            for search in searches
            for knobs in itertools.islice(dict.fromkeys(search.proposals()), 3 * width)
        ]
        identified = self._map(self.compilers, candidates.identify, ideas)
        work: list[tuple[Search, Knobs]] = []
        for search, knobs, identity in identified:
            if isinstance(identity, Crash):
                search.proposed.add(knobs)
                search.results[knobs] = _discarded(identity)
            elif sum(it[0] is search for it in work) < width:
                if search.is_new(knobs, identity):
                    work.append((search, knobs))
                elif knobs == search.best:
                    search.best = search.identities[identity]
        return work

    def _compile(self, work: Work) -> Work:
        """Returns those that compile and fit."""
        compiled = self._map(self.compilers, candidates.precompile, work)
        for search, knobs, problem in compiled:
            if problem:
                search.results[knobs] = _discarded(problem)
        return [(search, knobs) for search, knobs, problem in compiled if not problem]

    def _measure(self, work: Work) -> bool:
        """Says whether the budget allowed all of it."""
        measured = self._map(self.timer, candidates.measure, work)
        for search, knobs, it in measured:
            search.results[knobs] = _discarded(it) if isinstance(it, Crash) else it
        return len(measured) == len(work)

    def _decide(self, search: Search) -> None:
        """A challenger has to win twice."""
        results, challenger = search.results, search.challenger()
        if challenger is None:
            enough = len(results) > 2 * len(search.knobs) + 16
            search.settled = enough or next(search.proposals(), None) is None
        elif self._measure([(search, search.best), (search, challenger)]):
            if is_better(results[challenger], results[search.best]):
                search.best = challenger

    def _save(self, search: Search) -> None:
        best, untuned = search.results[search.best], search.results[()]
        if best.problem:
            return
        record = {
            "kernels": self._digest(search.variant, dict(search.best)),
            "samples": _samples(search.variant),
            "card": self.gpu["card"],
            "triton": self.gpu["triton"],
            "knobs": dict(search.best),
            "microseconds": round(best.time, 1),
            "untuned_microseconds": None if untuned.problem else round(untuned.time, 1),
            "error": float(f"{best.error:.1e}"),
            "finished": search.settled,
        }
        records.save_record(self._path(search.variant), search.variant.key, record)


def _discarded(why: Crash | str) -> Measurement:
    return Measurement(problem=why.reason if isinstance(why, Crash) else why)


def _samples(variant: Variant) -> list[str]:
    return [
        it.describe(variant.assumptions).removesuffix("dense").rstrip(", ")
        for it in sample_cases(variant)
    ]
