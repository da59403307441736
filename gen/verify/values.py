"""Values and memory: a variant against its family's float64 reference."""

import math
from collections.abc import Iterator
from typing import Any

from kernfit.config.variants import Assumptions
from kernfit.harness.cases import Case, hard_case, size_cases
from kernfit.harness.jobs import Report
from kernfit.harness.sampling import EXACT, reference_of
from kernfit.harness.trial import Outcome, Trial
from kernfit.spec import Size
from kernfit.templates._shared.private_triton import is_gluon
from kernfit.verify.subject import Subject, paths

# Launch code picks its algorithm by how full the GPU would be, so both are tried.
SM_COUNTS, SM_COUNTS_OF_GLUON = (132, 1), (132, 12, 1)
# A few sums can all cancel by chance, and then their relative error says nothing.
FEW, DRAWS = 64, 8
TOO_LARGE = "too large for this GPU, where it is never chosen"


def trials(subject: Subject) -> Iterator[tuple[Case, Any]]:
    """The job's cases, then the cheapest that reach what those left out."""
    job, family = subject.job, subject.source.spec
    gpus = [subject.gpu_here(it) for it in SM_COUNTS]
    seen: set[tuple[Any, ...]] = set()
    cases = job.cases()
    for index, case in enumerate(cases, job.shard or 0):
        gpu = gpus[index // 2 % 2]
        seen |= paths(subject.planner(case)(gpu).launches)
        yield case, gpu
    if job.shard:
        return

    def cost(case: Case) -> int:
        return math.prod(case.values[it.name] for it in family.all(Size))

    searches = [(cases[0], gpus)]
    if subject.has_gluon:  # whose guards may ask for any of the flags
        scheduling = [
            subject.gpu_here(it, with_gluon=True) for it in SM_COUNTS_OF_GLUON
        ]
        searches += [(it, scheduling) for it in cases]
    for base, among in searches:
        for case in sorted(size_cases(family, subject.assumptions, base), key=cost):
            plan = subject.planner(case)
            for gpu in among:
                launches = plan(gpu).launches
                if among is gpus or any(is_gluon(it.kernel) for it in launches):
                    if new := paths(launches) - seen:
                        seen |= new
                        yield case, gpu


def hard_trials(subject: Subject) -> Iterator[tuple[Case, Any]]:
    """Each of the family's hard samples. The cases of a generic variant take turns."""
    job, module = subject.job, reference_of(subject.source.folder)
    names = list(getattr(module, "HARD_SAMPLES", ()))
    sizes = getattr(module, "HARD_SIZES", {})
    for index, name in enumerate(names):
        if job.shard is None or job.shard % len(names) == index:
            family, base = subject.source.spec, job.cases()[0]
            case = hard_case(family, subject.assumptions, base, name, sizes)
            yield case, subject.gpu_here(SM_COUNTS[index % 2])


def check_values(subject: Subject, report: Report) -> None:
    for case, gpu in (*trials(subject), *hard_trials(subject)):
        run_case(subject, subject.assumptions, case, gpu, report, forced=True)


def run_case(
    subject: Subject,
    assumptions: Assumptions,
    case: Case,
    gpu: Any,
    report: Report,
    forced: bool,
) -> None:
    """Forced, the subject must be what runs; otherwise it must not."""
    where = f"with {case.describe(subject.assumptions)}"
    trial = Trial(subject.package, subject.source, assumptions, case, subject.device)
    name = subject.variant.name
    try:
        outcome = trial.run(name if forced else None, gpu)
    except Exception as problem:
        if "CUDA error" in str(problem):
            raise  # this process's context is gone
        if subject.is_too_large(problem):
            report.notes.append(TOO_LARGE)
        else:
            report.problems.append(f"{where}: {root_cause(problem)}")
        return
    report.calls += 1
    ran, wanted = outcome.runner.ran, subject.tuned.get(gpu.architecture, name)
    if forced and ran == name != wanted and subject.is_foreign:
        report.notes.append(TOO_LARGE)
    elif (ran == wanted) != forced:
        report.problems.append(f"{where}: the call ran on {ran}")
    faults = [*trial.wrong_dtypes(outcome), *trial.strays(outcome)]
    report.problems += [f"{where}: {it}" for it in faults]
    if outcome.runner.sampled and forced:
        report.notes.append("on a sample of its programs, first and last included")
    errors = trial.errors(outcome)
    if any(error > allowed for error, allowed in errors.values()):
        first, errors = errors, resampled_errors(trial, outcome)
        if errors != first:
            report.notes.append(
                f"a result of few numbers was measured on up to {DRAWS} inputs"
            )
    for result, (error, allowed) in errors.items():
        report.error = max(report.error, error / allowed)
        if error > allowed:
            report.problems.append(
                f"{where}: {result} has error {error:.1e}, over {allowed:.0e}"
            )


def resampled_errors(trial: Trial, outcome: Outcome) -> dict[str, tuple[float, float]]:
    """`trial.errors`, on more inputs for a result of few numbers that is over its limit."""
    errors = trial.errors(outcome)
    few = [
        result
        for result, (error, allowed) in errors.items()
        if EXACT < allowed < error < math.inf and trial.truth[result].numel() < FEW
    ]
    draws = [(trial, outcome)]
    while len(draws) < DRAWS and any(errors[it][0] > errors[it][1] for it in few):
        other = trial.redrawn(len(draws))
        draws.append((other, other.run(*outcome.steering)))
        errors = errors | {it: (_pooled(draws, it), errors[it][1]) for it in few}
    return errors


def _pooled(draws: list[tuple[Trial, Outcome]], result: str) -> float:
    """The relative error of one result on all these inputs together."""
    norms = [trial.truth[result].norm().item() for trial, _ in draws]
    errors = [trial.errors(outcome)[result][0] for trial, outcome in draws]
    wrong = math.hypot(*(a * b for a, b in zip(errors, norms, strict=True)))
    size = math.hypot(*norms)
    return wrong / size if size and math.isfinite(wrong) else math.inf


def root_cause(problem: BaseException) -> str:
    while problem.__cause__ is not None:
        problem = problem.__cause__
    return f"{type(problem).__name__}: {problem}"
