"""What workers do for `kernfit bench`. torch is imported only once they do it."""

import math
from dataclasses import dataclass
from typing import Any

from kernfit.config.variants import GENERIC
from kernfit.harness.cases import Case, sample_cases
from kernfit.harness.gpus import gpu_here
from kernfit.harness.jobs import Job


@dataclass(frozen=True)
class Row:
    variant: str
    sample: str
    microseconds: float
    generic_microseconds: float
    pytorch_microseconds: float | None
    gigabytes_a_second: float
    share_of_floor: float
    error: float
    within_tolerance: bool


def _trials(job: Job, device: str) -> list[Any]:
    from kernfit.harness.loading import load_package
    from kernfit.harness.trial import Trial

    variant, package = job.row().variant, load_package(job.out)
    cases: list[Case] = sample_cases(variant)
    return [
        Trial(package, variant.source, variant.assumptions, it, device) for it in cases
    ]


def precompile(job: Job) -> None:
    import torch

    for trial in _trials(job, "meta"):
        for name in (job.variant, GENERIC):
            for plan in trial.run(name, gpu_here(job.out)).runner.plans:
                trial.package.runtime("launcher").Launcher(
                    plan, torch.device("cuda", 0)
                )


def measure(job: Job) -> list[Row]:
    from kernfit.harness.sampling import leaves
    from kernfit.harness.timing import copy_bandwidth, time_call

    rows = []
    for trial in _trials(job, "cuda"):
        generic = time_call(trial.run(GENERIC).runner.replay).microseconds
        outcome = trial.run(job.variant)
        elapsed = time_call(outcome.runner.replay).microseconds
        if trial.states:
            outcome = trial.replayed(outcome)
        errors = trial.errors(outcome).values()
        tensors = [
            it
            for name, it in leaves([trial.arguments, outcome.results, trial.upstream])
            if name not in trial.states
        ]
        # The rows of a pool that the call uses are read and written, and no others.
        for name, state in trial.states.items():
            tensors += [state.tensor[trial.changed[name]]] * 2
        moved = sum(
            it.element_size()
            * math.prod(n for n, s in zip(it.shape, it.stride(), strict=True) if s)
            for it in tensors
        )
        rows.append(
            Row(
                job.label,
                trial.case.describe(job.row().variant.assumptions)
                .removesuffix("dense")
                .rstrip(", "),
                elapsed,
                generic,
                _pytorch(trial),
                moved / elapsed / 1e3,
                moved / copy_bandwidth() / elapsed,
                max(error for error, _ in errors),
                all(error <= allowed for error, allowed in errors)
                and not trial.strays(outcome),
            )
        )
    return rows


def _pytorch(trial: Any) -> float | None:
    """The family's reference, eager, in the call's dtypes or else in fp32."""
    from kernfit.harness import sampling
    from kernfit.harness.timing import time_eager

    reference = sampling.reference_of(trial.source.folder).reference
    singles = sampling.mapped(
        lambda it: it.float() if it.is_floating_point() else it, trial.arguments
    )
    for arguments in (trial.arguments, singles):
        try:
            elapsed = time_eager(trial.evaluate, reference, arguments)
            if trial.source.is_backward:
                elapsed -= time_eager(reference, **arguments)
            return elapsed
        except RuntimeError:  # no kernel for this dtype, or no room
            continue
    return None
