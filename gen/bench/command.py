"""`kernfit bench`: compiles on all cores, then times one variant at a time."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict

from kernfit.bench import measuring
from kernfit.console import progress, show, table, warn
from kernfit.harness.cases import sample_cases
from kernfit.harness.gpus import describe_gpu
from kernfit.harness.jobs import Job
from kernfit.harness.workers import Crash, Pool, require_gpu
from kernfit.processes import cores


def bench(found: Sequence[Job], as_json: bool) -> bool:
    """Says whether every variant ran, and was within its tolerance."""
    require_gpu("bench")
    jobs = [
        it for it in found if it.shard is None and not (it.architecture or it.unlisted)
    ]
    jobs += [
        it
        for it in found
        if it.shard == 0 and it.family not in {j.family for j in jobs}
    ]
    for job in jobs:
        sample_cases(job.row().variant)  # refuses here, and not in every worker
    rows: list[measuring.Row] = []
    passed = True
    with Pool(1) as timer, progress("measuring", 2 * len(jobs)) as advance:
        timer.warm()
        with Pool(min(cores(), 16)) as compilers:
            for job, _ in compilers.map(measuring.precompile, jobs):
                advance(f"compiled {job.label}")
        for job, result in timer.map(measuring.measure, jobs):
            advance(f"timed {job.label}")
            if isinstance(result, Crash):
                warn(f"{job.label}: {result.reason}")
                passed = False
            else:
                rows += result
        ((_, gpu),) = timer.map(describe_gpu, [found[0].out])
    about = {} if isinstance(gpu, Crash) else {it: gpu[it] for it in ("card", "triton")}
    if as_json:
        finite = [
            asdict(it) | ({} if math.isfinite(it.error) else {"error": None})
            for it in rows
        ]
        print(json.dumps(about | {"rows": finite}, indent=1))
    else:
        show(", ".join(f"{name}: {value}" for name, value in about.items()))
        _print(rows)
    return passed and all(it.within_tolerance for it in rows)


def _print(rows: Sequence[measuring.Row]) -> None:
    result = table(
        "variant",
        "µs",
        "generic µs",
        "PyTorch µs",
        "GB/s",
        "of floor",
        "error",
        "sample",
    )
    for it in rows:
        result.add_row(
            it.variant,
            f"{it.microseconds:.1f}",
            f"{it.generic_microseconds:.1f}",
            (
                "-"
                if it.pytorch_microseconds is None
                else f"{it.pytorch_microseconds:.0f}"
            ),
            f"{it.gigabytes_a_second:.0f}",
            f"{it.share_of_floor:.0%}",
            f"{it.error:.0e}" + ("" if it.within_tolerance else " TOO LARGE"),
            it.sample,
        )
    show(result)
