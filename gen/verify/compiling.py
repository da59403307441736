"""Compilation for a target that need not be present."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernfit.config.targets import TARGETS
from kernfit.harness.cases import (
    Case,
    largest_cases,
    sample_cases,
    size_cases,
    typical_case,
)
from kernfit.harness.jobs import Report
from kernfit.spec import Size
from kernfit.templates._shared.launch.limits import usage
from kernfit.templates._shared.private_triton import GPUTarget
from kernfit.verify.subject import Subject, paths
from kernfit.verify.values import SM_COUNTS_OF_GLUON, root_cause


def spilled_bytes(compiled: Any) -> int:
    """Registers that a thread keeps in memory."""
    if "amdgcn" in compiled.asm:
        return 4 * sum(
            map(int, re.findall(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"]))
        )
    return usage(compiled, "STACK")


def _launches(subject: Subject, gpu: Any) -> Iterator[tuple[Case, Any]]:
    """Those of the entry's samples and the largest calls, then those that reach other code."""
    family, assumptions, job = subject.source.spec, subject.assumptions, subject.job
    certain, others = job.cases()[:1], []
    if not job.shard:
        typical = typical_case(family, assumptions, {})
        samples = sample_cases(subject.variant)
        if job.once:
            sizes = [it.name for it in family.all(Size)]
            certain = [
                max(samples, key=lambda it: math.prod(it.values[n] for n in sizes))
            ]
        else:
            certain = [*samples, *largest_cases(family, assumptions)]
        others = [*job.cases(), *size_cases(family, assumptions, typical)]
    seen: set[Any] = set()
    done: set[Any] = set()
    identity = subject.package.runtime("compiler").identity
    for case in [*certain, *others]:
        for launch in subject.planner(case)(gpu).launches:
            ways = {it[:1] if job.once else it for it in paths([launch])}
            if (case in certain or ways - seen) and identity(launch) not in done:
                seen |= ways
                done.add(identity(launch))
                yield case, launch


def _gpu(subject: Subject) -> Any:
    name = subject.job.target
    return subject.gpu(name, TARGETS[name].processors, TARGETS[name].shared_memory)


def _all_launches(subject: Subject) -> Iterator[tuple[Case, Any]]:
    """The portable ones, and then those that only a GPU with Gluon adds."""
    gpu = _gpu(subject)
    yield from (portable := list(_launches(subject, gpu)))
    known = {it.kernel for _, it in portable}
    for count in SM_COUNTS_OF_GLUON if subject.has_gluon else ():
        own = replace(gpu, processors=count, gluon_capability=gpu.cuda_capability)
        added = [it for it in _launches(subject, own) if it[1].kernel not in known]
        known |= {it.kernel for _, it in added}
        yield from added


def _fitted(subject: Subject, launch: Any) -> Any:
    """The compilation that the job's target would load."""
    target, compiler = TARGETS[subject.job.target], subject.package.runtime("compiler")
    build = functools.partial(
        compiler.compile_for,
        GPUTarget(*target[:3]),
        launch.kernel,
        compiler.specialization(launch),
    )
    return compiler.fitted(launch, build, target.shared_memory)


def check_compiles(subject: Subject, report: Report) -> None:
    for case, launch in _all_launches(subject):
        where = f"{launch.kernel.fn.__name__} with {case.describe(subject.assumptions)}"
        try:
            compiled = _fitted(subject, launch)
        except Exception as problem:
            if subject.is_too_large(problem):
                _check_substitute(subject, case, f"{where}: {problem}", report)
            else:
                report.problems.append(f"{where}: {root_cause(problem)}")
        else:
            report.calls += 1
            report.shared_memory = max(report.shared_memory, compiled.metadata.shared)
            report.spilled = max(report.spilled, spilled_bytes(compiled))


def serving(subject: Subject, case: Case) -> str:
    """The module that dispatch reaches on the job's target. Raises if none fits."""

    def load(plan: Any) -> None:
        for launch in plan.launches:
            _fitted(subject, launch)

    return subject.dispatched(case, _gpu(subject), load)


def _check_substitute(
    subject: Subject, case: Case, excess: str, report: Report
) -> None:
    """A call that is too large for its variant must fit another."""
    try:
        module = serving(subject, case)
    except Exception as problem:
        report.problems.append(f"{excess}. No variant steps in: {root_cause(problem)}")
    else:
        report.notes.append(f"too large for {subject.job.target}: {module} steps in")
