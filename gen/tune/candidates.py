"""What workers do with one set of knobs. torch is imported only once they do it."""

import functools
import hashlib
import importlib
import inspect
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernfit.config.variants import Variant
from kernfit.emit.render import render_variant
from kernfit.harness.cases import sample_cases
from kernfit.harness.gpus import gpu_here
from kernfit.harness.jobs import cached_config
from kernfit.harness.loading import load_package
from kernfit.spec import Value


@dataclass(frozen=True)
class Candidate:
    """`package` is a scratch package, which this candidate's module is added to."""

    config: Path
    package: Path
    label: str
    knobs: tuple[tuple[str, Value], ...] = ()

    @property
    def variant(self) -> Variant:
        return next(
            it for it in cached_config(self.config).select() if it.label == self.label
        )


@dataclass(frozen=True)
class Measurement:
    """A time for each sample. `problem` says why the candidate is discarded."""

    times: tuple[float, ...] = ()
    noise: float = 0.0  # relative
    error: float = 0.0
    problem: str = ""

    @property
    def time(self) -> float:
        return (
            math.inf if self.problem else math.prod(self.times) ** (1 / len(self.times))
        )


@functools.cache
def _install(candidate: Candidate) -> str:
    """Make the candidate a variant that can be forced, and name it."""
    variant, package = candidate.variant, load_package(candidate.package)
    name = "candidate_" + hashlib.sha256(repr(candidate).encode()).hexdigest()[:16]
    path = candidate.package / variant.source.name / f"{name}.py"
    if not path.exists():
        path.write_text(render_variant(variant, dict(candidate.knobs)), "utf-8")
    importlib.invalidate_caches()
    row = package.runtime("variants").Variant(name, {}, dispatched=False)
    package.dispatcher(variant.source).variants.insert(0, row)
    return name


@functools.lru_cache(maxsize=4)
def _trials(base: Candidate, device: str) -> list[Any]:
    from kernfit.harness.trial import Trial

    variant, package = base.variant, load_package(base.package)
    cases = sample_cases(variant)
    return [
        Trial(package, variant.source, variant.assumptions, it, device) for it in cases
    ]


def _runners(candidate: Candidate) -> list[Any]:
    trials = _trials(replace(candidate, knobs=()), "meta")
    return [
        it.run(_install(candidate), gpu_here(candidate.package)).runner for it in trials
    ]


def identify(candidate: Candidate) -> str:
    """The same for candidates that launch the same code in the same way."""
    digest = hashlib.sha256()
    for runner in _runners(candidate):
        for launch in runner.plan.launches:
            source = inspect.getsource(launch.kernel.fn)
            digest.update(
                repr((source, launch.programs, launch.args, launch.options)).encode()
            )
    return digest.hexdigest()


def precompile(candidate: Candidate) -> str:
    """Fill Triton's cache. Returns why the candidate is discarded, if it is."""
    import torch

    launcher = load_package(candidate.package).runtime("launcher").Launcher
    try:
        for runner in _runners(candidate):
            for plan in [runner.plan] if candidate.knobs else runner.plans:
                launcher(plan, torch.device("cuda", 0))
    except Exception as problem:
        return f"{type(problem).__name__}: {str(problem).strip().splitlines()[-1:]}"
    return ""


def measure(candidate: Candidate) -> Measurement:
    """The results are checked after the timed runs, which have had the chance to race."""
    from kernfit.harness.timing import time_call

    times, noise, worst = [], 0.0, 0.0
    for trial in _trials(replace(candidate, knobs=()), "cuda"):
        outcome = trial.run(_install(candidate))
        first = {name: it.clone() for name, it in outcome.results.items()}
        first |= outcome.storages
        timing = time_call(outcome.runner.replay)
        if trial.states:
            outcome = trial.replayed(outcome)
        for stray in trial.strays(outcome):
            return Measurement(problem=stray)
        last = outcome.results | outcome.storages
        for name, (error, allowed) in trial.errors(outcome).items():
            if error > allowed:
                return Measurement(problem=f"{name} has error {error:.1e}")
            if not _bytes(first[name]).equal(_bytes(last[name])):
                return Measurement(problem=f"{name} differs from run to run")
            worst = max(worst, error)
        times.append(timing.microseconds)
        noise = max(noise, timing.noise / timing.microseconds)
    return Measurement(tuple(times), noise, worst)


def _bytes(tensor: Any) -> Any:
    """A storage has NaN between its elements, which equals nothing."""
    import torch

    return tensor.flatten().view(torch.uint8)
