"""Values and memory: a variant against its family's float64 reference."""

import math
from collections.abc import Iterator
from typing import Any

from kernfit.cases import Case, size_cases
from kernfit.spec import Size
from kernfit.trial import Trial
from kernfit.variants import Assumptions
from kernfit.verify.jobs import Report
from kernfit.verify.subject import Subject, paths

# Launch code picks its algorithm by how full the card would be, so both are tried.
PROCESSORS = (132, 1)


def trials(subject: Subject) -> Iterator[tuple[Case, Any]]:
    """The job's cases, then the cheapest that reach what those left out."""
    job, family = subject.job, subject.source.spec
    shared = 99 * 1024
    architecture = job.architecture or "untuned"
    if subject.device == "cuda":
        import torch

        shared = (
            subject.package.runtime("card")
            .card_of(torch.device("cuda", 0))
            .shared_memory
        )
    cards = [subject.card(architecture, it, shared) for it in PROCESSORS]

    seen: set[tuple[Any, ...]] = set()
    cases = job.cases()
    for index, case in enumerate(cases, job.shard or 0):
        card = cards[index // 2 % 2]
        seen |= paths(subject.planner(case)(card).launches)
        yield case, card
    if job.shard:
        return

    def cost(case: Case) -> int:
        return math.prod(case.values[it.name] for it in family.all(Size))

    for case in sorted(size_cases(family, subject.assumptions, cases[0]), key=cost):
        plan = subject.planner(case)
        for card in cards:
            if new := paths(plan(card).launches) - seen:
                seen |= new
                yield case, card


def check_values(subject: Subject, report: Report) -> None:
    for case, card in trials(subject):
        run_case(subject, subject.assumptions, case, card, report, forced=True)


def run_case(
    subject: Subject,
    assumptions: Assumptions,
    case: Case,
    card: Any,
    report: Report,
    forced: bool,
) -> None:
    """Forced, the subject must be what runs; otherwise it must not."""
    where = f"with {case.describe(subject.assumptions)}"
    trial = Trial(subject.package, subject.source, assumptions, case, subject.device)
    name = subject.variant.name
    try:
        outcome = trial.run(name if forced else None, card)
    except Exception as problem:
        if "CUDA error" in str(problem):
            raise  # this process's context is gone
        unfit = isinstance(problem, subject.package.runtime("plan").DoesNotFit)
        if unfit and not subject.variant.generic:
            report.notes.append("too large for this card, where it is never chosen")
        else:
            report.problems.append(f"{where}: {root_cause(problem)}")
        return
    report.calls += 1
    if (outcome.runner.ran == subject.tuned.get(card.architecture, name)) != forced:
        report.problems.append(f"{where}: the call ran on {outcome.runner.ran}")
    if outcome.runner.sampled and forced:
        report.notes.append("on a sample of its programs, first and last included")
    for result, (error, allowed) in trial.errors(outcome).items():
        report.error = max(report.error, error / allowed)
        if error > allowed:
            report.problems.append(
                f"{where}: {result} has error {error:.1e}, over {allowed:.0e}"
            )


def root_cause(problem: BaseException) -> str:
    while problem.__cause__ is not None:
        problem = problem.__cause__
    return f"{type(problem).__name__}: {problem}"
