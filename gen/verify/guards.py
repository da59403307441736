"""Guards: a call that breaks just one assumption must go elsewhere."""

from collections.abc import Iterator
from typing import Any

from kernfit.config.variants import Assumptions
from kernfit.harness.cases import Case, nearest_valid, options
from kernfit.harness.jobs import Report
from kernfit.spec import Input, Size
from kernfit.templates._shared.assumptions import (
    AtMost,
    MultipleOf,
    Product,
    broken,
    holds,
)
from kernfit.verify.subject import Subject
from kernfit.verify.values import SM_COUNTS, run_case


def check_guards(subject: Subject, report: Report) -> None:
    """Uses a real call where one exists, and else the facts that it would have.

    There is none where rules tie two axes together, as a flag that fixes a size does.
    """
    family = subject.source.spec
    first = subject.job.cases()[0].values
    roomy = {
        it.name: min((n for n in options(it, subject.assumptions) if n > 1), default=1)
        for it in family.all(Size)
    }
    base = nearest_valid(family, subject.assumptions, {**first, **roomy}) or dict(first)
    valid = subject.facts(Case(base), subject.assumptions)
    rows = subject.package.dispatcher(subject.source).variants
    row = next(it for it in rows if it.name == subject.variant.name)
    guard = subject.package.runtime("assumptions").broken

    kinds_run: set[object] = set()
    for fact in subject.assumptions:
        values = _wrong_values(subject, fact, dict(valid))
        facts = {**valid, fact: values[0]}
        for case, assumptions in _violations(subject, fact, values, base):
            try:
                real = subject.facts(case, assumptions)
            except (TypeError, ValueError):
                continue  # not a valid call
            if broken(subject.assumptions, real) == [fact]:
                facts, kind = real, _kind(subject, fact)
                if subject.job.runs_violations and kind not in {
                    *kinds_run,
                    "index_bits",
                }:
                    kinds_run.add(kind)
                    gpu = subject.gpu_here(SM_COUNTS[0])
                    run_case(subject, assumptions, case, gpu, report, forced=False)
                break
        report.guards += 1
        for call in (facts, *({**valid, fact: it} for it in values)):
            if fact not in guard(row.assumptions, call):
                report.problems.append(
                    f"its guard lets a call with {fact}={call[fact]} through"
                )
                break


def _kind(subject: Subject, fact: str) -> str:
    if axis := subject.source.spec.axes.get(fact):
        return type(axis).__name__
    return "stride" if "_stride_" in fact else "aligned" if "_aligned" in fact else fact


def _wrong_values(subject: Subject, fact: str, values: dict[str, Any]) -> list[Any]:
    """Those that a looser guard would be the likeliest to accept."""
    assumed, axis = subject.assumptions[fact], subject.source.spec.axes.get(fact)
    if axis and axis.choices:
        return [it for it in axis.choices if it != assumed] or [...]
    if fact == "index_bits" or assumed is True:
        return [64 if fact == "index_bits" else False]
    n: Any = assumed.value(values) if isinstance(assumed, Product) else assumed
    n = n.n if isinstance(n, MultipleOf | AtMost) else n
    divisors = [n // it for it in range(2, min(n, 1024) + 1) if n % it == 0]
    near = dict.fromkeys([n + 1, n - 1, 2 * n, *divisors, 0])
    return [
        it for it in near if it >= 0 and not holds(fact, assumed, values | {fact: it})
    ]


def _violations(
    subject: Subject, fact: str, wrong: list[Any], base: dict[str, Any]
) -> Iterator[tuple[Case, Assumptions]]:
    family, assumptions = subject.source.spec, subject.assumptions
    if fact == "index_bits":
        inputs = family.all(Input)
        for size in family.all(Size):
            if size.name not in assumptions and any(
                size.name in it.dims[:2] for it in inputs
            ):
                yield Case(base | {size.name: 2**31}), assumptions
        return
    for value in wrong:
        changed = {**assumptions, fact: value}
        values = base | {fact: value} if fact in family.axes else base
        if value is not ... and (valid := nearest_valid(family, changed, values)):
            yield Case(valid), changed
