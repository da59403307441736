"""`kernfit verify`: runs the jobs on all cores, and reports."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from kernfit.config.targets import TARGETS
from kernfit.console import progress, show, table
from kernfit.harness.jobs import Job, Report
from kernfit.harness.workers import Crash, Pool, has_gpu
from kernfit.processes import cores
from kernfit.verify.checking import check

Reports = dict[tuple[str, str], Report]  # by label and target


def compile_jobs(
    jobs: Sequence[Job],
    targets: Sequence[str],
    every: int,
    cases: int | None = None,
    once: bool = False,
) -> list[Job]:
    """For each target, the generic variants and one in `every` of each family's others.

    A generic variant's first job reaches all its kernels. Of its others, which are other
    dtypes and flags, one in `cases` is taken, or else in `every`.
    A tuned module is compiled for the architectures that it serves, and no other.
    """
    if not targets:
        return []
    groups: dict[tuple[str, str, str], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.unlisted:
            continue
        kind, wanted = "specialized" if job.shard is None else "generic", targets
        if job.architecture:
            tuned = job.row().tuned
            served = [it for it in tuned if tuned[it] == tuned[job.architecture]]
            kind, wanted = "tuned", [it for it in served if it in TARGETS]
        for target in wanted:
            architecture = job.architecture and target
            groups[target, job.family, kind].append(
                replace(
                    job, target=target, architecture=architecture, runs_violations=False
                )
            )
    return [it for it in jobs if it.unlisted] + [
        replace(job, once=once)
        for (target, _, kind), group in groups.items()
        for index, job in enumerate(group, list(TARGETS).index(target))
        if job.shard == 0
        or index % min(kind == "generic" and cases or every, len(group)) == 0
    ]


def verify(running: Sequence[Job], compiling: Sequence[Job], as_json: bool) -> bool:
    gpu = bool(running) and has_gpu()
    compiling = [it for it in compiling if it not in running]
    reports: Reports = {
        (job.label, job.target): Report() for job in [*running, *compiling]
    }
    with progress("verifying", len(running) + len(compiling)) as advance:
        for job, result in _results(running, compiling, gpu):
            result = Report([result.reason]) if isinstance(result, Crash) else result
            _merge(reports[job.label, job.target], result)
            advance(f"{job} {job.target}".strip() + ": FAILED" * bool(result.problems))
    passed = not any(it.problems for it in reports.values())
    where = "GPU" if gpu else "interpreter"
    if as_json:
        checks = [
            {
                "variant": label,
                "on": target or where,
                "passed": not it.problems,
                **asdict(it),
            }
            | ({} if math.isfinite(it.error) else {"error": None})
            for (label, target), it in reports.items()
        ]
        print(
            json.dumps({"passed": passed, "checks": checks}, indent=1, allow_nan=False)
        )
    else:
        _print(reports, where)
    return passed


def _results(
    running: Sequence[Job], compiling: Sequence[Job], gpu: bool
) -> Iterator[tuple[Job, Report | Crash]]:
    for jobs, interpret in ((running, not gpu), (compiling, False)):
        with Pool(min(cores(), 16) if gpu else cores(), interpret) as pool:
            yield from pool.map(_check_aside, jobs)


def _check_aside(job: Job) -> Report:
    """What a kernel or the compiler prints must not end up in the report."""
    os.dup2(2, 1)
    return check(job)


def _merge(total: Report, part: Report) -> None:
    total.problems += part.problems
    total.notes += [it for it in part.notes if it not in total.notes]
    total.calls += part.calls
    total.guards += part.guards
    total.error = max(total.error, part.error)
    total.shared_memory = max(total.shared_memory, part.shared_memory)
    total.spilled = max(total.spilled, part.spilled)


def _print(reports: Reports, where: str) -> None:
    ran = table("variant", "on", "calls", "error / tolerance", "guards", "result")
    built = table(
        "variant", "compiled for", "kernels", "shared KB", "spilled bytes", "result"
    )
    for (label, target), it in reports.items():
        result = "; ".join(["FAILED" if it.problems else "ok", *it.notes])
        if target:
            sizes = f"{it.shared_memory / 1024:.0f}", str(it.spilled or "-")
            built.add_row(label, target, str(it.calls), *sizes, result)
        else:
            ran.add_row(
                label, where, str(it.calls), f"{it.error:.2f}", str(it.guards), result
            )
        for problem in it.problems:
            show(f"{label} on {target or where}: {problem}")
    for section in (ran, built):
        if section.row_count:
            show(section)
    failed = sum(bool(it.problems) for it in reports.values())
    show(f"{len(reports) - failed} passed, {failed} failed")
