"""Compilation for a target that need not be present."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kernfit.cases import Case, largest_cases, size_cases, typical_case
from kernfit.targets import TARGETS, Target
from kernfit.verify.jobs import Report
from kernfit.verify.subject import Subject, paths
from kernfit.verify.values import root_cause


def compile_launch(launch: Any, target: Target, **options: Any) -> Any:
    """Specialized on its arguments as Triton does at a launch."""
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, arg) in enumerate(
        zip(launch.kernel.params, launch.args, strict=True)
    ):
        is_one = type(arg) is int and arg == 1 and not parameter.do_not_specialize
        if parameter.is_constexpr or arg is None or is_one:
            signature[parameter.name], constants[parameter.name] = "constexpr", arg
            continue
        signature[parameter.name] = mangle_type(arg)
        number = arg.data_ptr() if hasattr(arg, "data_ptr") else arg
        open_ended = (
            parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        )
        if type(number) is int and number % 16 == 0 and not open_ended:
            attributes[index,] = [["tt.divisibility", 16]]
    source = ASTSource(launch.kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget(*target[:3]), options)


def spilled_bytes(compiled: Any) -> int:
    """Registers that a thread keeps in memory."""
    if "amdgcn" in compiled.asm:
        return 4 * sum(
            map(int, re.findall(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"]))
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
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
        certain.insert(0, typical)
        others = [*job.cases(), *size_cases(family, assumptions, typical)]
    seen: set[Any] = set()
    for case in [*certain, *others]:
        for launch in subject.planner(case)(card).launches:
            if case in certain or paths([launch]) - seen:
                seen |= paths([launch])
                yield case, launch


def check_compiles(subject: Subject, report: Report) -> None:
    """A specialized variant may be too large for a card, as the generic one steps in."""
    name, package = subject.job.target, subject.package
    target = TARGETS[name]
    card = subject.card(name, target.processors, target.shared_memory)
    for case, launch in _launches(subject, card):
        where = f"{launch.kernel.fn.__name__} with {case.describe(subject.assumptions)}"
        build = functools.partial(compile_launch, launch, target)
        try:
            compiled = package.runtime("launcher").fitted(
                launch, build, target.shared_memory
            )
        except package.runtime("plan").DoesNotFit as problem:
            if subject.variant.generic:
                report.problems.append(f"{where}: {problem}")
            else:
                report.notes.append(f"too large for {name}, where it is never chosen")
        except Exception as problem:
            report.problems.append(f"{where}: {root_cause(problem)}")
        else:
            report.calls += 1
            report.shared_memory = max(report.shared_memory, compiled.metadata.shared)
            report.spilled = max(report.spilled, spilled_bytes(compiled))
