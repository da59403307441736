"""Compilation for a target that need not be present."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

from kernfit.config.targets import TARGETS
from kernfit.harness.cases import Case, largest_cases, size_cases, typical_case
from kernfit.harness.jobs import Report
from kernfit.templates._shared.private_triton import GPUTarget, cuobjdump
from kernfit.verify.subject import Subject, paths
from kernfit.verify.values import root_cause


def spilled_bytes(compiled: Any) -> int:
    """Registers that a thread keeps in memory."""
    if "amdgcn" in compiled.asm:
        return 4 * sum(
            map(int, re.findall(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"]))
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [cuobjdump(), "-res-usage", file.name]
        usage = subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stdout
    return sum(map(int, re.findall(r"STACK:(\d+)", usage)))


def _launches(subject: Subject, card: Any) -> Iterator[tuple[Case, Any]]:
    """Those of a typical call, then those that reach other code."""
    family, assumptions, job = subject.source.spec, subject.assumptions, subject.job
    certain = job.cases()[:1] if job.shard else largest_cases(family, assumptions)
    others = []
    if not job.shard:
        typical = typical_case(family, assumptions, {})
        certain = [typical] if job.once else [typical, *certain]
        others = [*job.cases(), *size_cases(family, assumptions, typical)]
    seen: set[Any] = set()
    for case in [*certain, *others]:
        for launch in subject.planner(case)(card).launches:
            ways = {it[:1] if job.once else it for it in paths([launch])}
            if case in certain or ways - seen:
                seen |= ways
                yield case, launch


def check_compiles(subject: Subject, report: Report) -> None:
    name, package = subject.job.target, subject.package
    target = TARGETS[name]
    card = subject.card(name, target.processors, target.shared_memory)
    for case, launch in _launches(subject, card):
        where = f"{launch.kernel.fn.__name__} with {case.describe(subject.assumptions)}"
        compiler = package.runtime("compiler")
        build = functools.partial(
            compiler.compile_for,
            GPUTarget(*target[:3]),
            launch.kernel,
            compiler.specialization(launch),
        )
        try:
            compiled = compiler.fitted(launch, build, target.shared_memory)
        except Exception as problem:
            if subject.is_too_large(problem):
                report.notes.append(f"too large for {name}, where it is never chosen")
            else:
                report.problems.append(f"{where}: {root_cause(problem)}")
        else:
            report.calls += 1
            report.shared_memory = max(report.shared_memory, compiled.metadata.shared)
            report.spilled = max(report.spilled, spilled_bytes(compiled))
