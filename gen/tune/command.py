"""`kernfit tune`: shares the budget among the variants, and reports what was found."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernfit.config.reader import Config
from kernfit.config.variants import Variant
from kernfit.console import progress, show, table, warn
from kernfit.emit import writer
from kernfit.emit.package import build_package
from kernfit.files import clear_project
from kernfit.harness.workers import Pool, require_gpu
from kernfit.processes import cores
from kernfit.tune.search import Search
from kernfit.tune.tuner import Tuner

SECONDS_A_BATCH = 32.0  # of variants whose candidates compile side by side
SECONDS_A_VARIANT = 13.0  # on 16 cores


def scratch_package(config: Config, folder: Path) -> None:
    """The generic variants alone, to which candidates are added."""
    bare = {source: variants[-1:] for source, variants in config.variants.items()}
    files = build_package(replace(config, variants=bare), [])
    writer.apply(writer.compare(files, folder), folder)


def tune(
    config: Config, families: Sequence[str], budget: float | None, again: bool
) -> bool:
    """Says whether every variant that was tried has a correct choice."""
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    selected = config.select(families)
    variants = [it for it in selected if it.dispatched and not it.generic]
    require_gpu("tune")
    clear_project(config.path, config.out)
    if not variants:
        show("nothing to tune: the config requests no specialized variant")
        return True
    with (
        tempfile.TemporaryDirectory() as folder,
        Pool(min(cores(), 16)) as compilers,
        Pool(1) as timer,
    ):
        compilers.warm()
        timer.warm()
        scratch_package(config, Path(folder))
        tuner = Tuner(config, Path(folder), compilers, timer, deadline)
        searches = _search(tuner, variants if again else _unfinished(tuner, variants))
    passed = _report(searches)
    if left := len(_unfinished(tuner, variants)):
        count = f"{left} of {len(variants)}"
        show(f"{count} searches are unfinished; run it again to resume")
    show("`kernfit gen` applies the records")
    return passed


def _unfinished(tuner: Tuner, variants: Sequence[Variant]) -> list[Variant]:
    return [it for it in variants if not tuner.record(it).get("finished")]


def _search(tuner: Tuner, variants: Sequence[Variant]) -> list[Search]:
    """Those without a record come first."""
    waiting = sorted(variants, key=lambda it: bool(tuner.record(it)))
    most = SECONDS_A_VARIANT * tuner.slowness
    searches: list[Search] = []
    with progress("tuning", len(waiting)) as advance:
        while waiting and (left := tuner.deadline - time.monotonic()) > 0:
            share = min(most, 0.85 * left / len(waiting))  # some is kept for overruns
            # With a small share each has few candidates, so more of them fill the cores.
            count = max(4, min(12, round(SECONDS_A_BATCH / share)))
            batch = [tuner.start(it) for it in waiting[:count]]
            del waiting[:count]
            tuner.run(batch, share * len(batch))
            searches += batch
            for search in batch:
                advance(f"{search.variant.label}: {len(search.results)} candidates")
    return searches


def _report(searches: Sequence[Search]) -> bool:
    summary = table("variant", "untuned µs", "tuned µs", "tried", "discarded", "knobs")
    passed = True
    for search in searches:
        if not search.has_baseline:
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
