"""One variant of a package on disk, with the means to call it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernfit.config.targets import TARGETS
from kernfit.config.variants import Assumptions
from kernfit.harness.cases import Case
from kernfit.harness.jobs import Job
from kernfit.harness.loading import load_package
from kernfit.harness.running import Runner
from kernfit.harness.trial import Trial
from kernfit.templates._shared.launch.compiler import NO_CLUSTER, NO_GLUON
from kernfit.templates._shared.private_triton import is_gluon


class Subject:
    def __init__(self, job: Job) -> None:
        row = job.row()
        self.job, self.variant, self.tuned = job, row.variant, row.tuned
        self.source, self.assumptions = row.variant.source, row.variant.assumptions
        self.package = load_package(job.out)
        self.device = "cpu" if self.package.runtime("gpu").INTERPRETED else "cuda"

    @property
    def here(self) -> Any:
        """The GPU that runs it. A job that only compiles has none."""
        return self.package.runtime("gpu").gpu_of(torch.device(self.device, 0))

    @property
    def is_foreign(self) -> bool:
        """Whether this is a module tuned for another GPU than the one that runs it."""
        own = self.tuned.get(self.job.architecture)
        return self.device == "cuda" and own != self.tuned.get(self.here.architecture)

    @property
    def has_gluon(self) -> bool:
        name = self.tuned.get(self.job.architecture, self.variant.name)
        return _uses_gluon(self.package.module(f"{self.source.name}.{name}").launch)

    def is_too_large(self, problem: Exception) -> bool:
        """Which is no fault if another variant steps in. Failing to compile is one."""
        unfit = isinstance(problem, self.package.runtime("plan").DoesNotFit)
        fails = NO_CLUSTER in str(problem) or NO_GLUON in str(problem)
        return unfit and not self.variant.generic and not fails

    def gpu(
        self, architecture: str, sms: int, shared_memory: int, gluon: int = 0
    ) -> Any:
        """A GPU like this one, but on which the job's own module is chosen."""
        name = self.job.architecture or f"{architecture}, untuned"
        return self.package.runtime("gpu").Gpu(name, sms, shared_memory, gluon)

    def gpu_here(self, sms: int, with_gluon: bool = False) -> Any:
        """The interpreter has room for whatever a module was tuned to use, and models Hopper's Gluon."""
        target = TARGETS.get(self.job.architecture) if self.device == "cpu" else None
        shared_memory = (target or self.here).shared_memory
        gluon = 90 if self.device == "cpu" else self.here.gluon_capability
        return self.gpu(self.here.architecture, sms, shared_memory, gluon * with_gluon)

    def facts(self, case: Case, assumptions: Assumptions) -> Any:
        """What the package makes of a call, on tensors that hold no data."""
        trial = Trial(self.package, self.source, assumptions, case, "meta")
        call_of = self.package.runtime("explain").call_of
        return call_of(trial.function, **trial.arguments)[1].facts

    def planner(self, case: Case) -> Callable[[Any], Any]:
        """A function from a GPU to this variant's plan for the case."""
        trial = Trial(self.package, self.source, self.assumptions, case, "meta")
        return lambda gpu: trial.run(self.variant.name, gpu).runner.plan

    def dispatched(self, case: Case, gpu: Any, load: Callable[[Any], None]) -> str:
        """The module that dispatch gives the case, if `load` refuses plans as a GPU does."""
        trial = Trial(self.package, self.source, self.assumptions, case, "meta")
        runner = Runner(self.package, self.source.name)

        def backend(plan: Any, device: torch.device) -> Any:
            if plan.module.startswith(runner.prefix):
                load(plan)
            return runner(plan, device)

        steering = self.package.runtime("steering")
        with steering.steered(steering.Steering({}, backend=backend, gpu=gpu)):
            trial.evaluate(trial.function, trial.arguments)
        return runner.ran


def _uses_gluon(host: Any) -> bool:
    """Of a `launch`, which may leave its work to one in another module."""
    named = [host.__globals__.get("launch_with", host).__globals__, host.__globals__]
    return any(
        hasattr(it, "arg_names") and is_gluon(it)
        for each in named
        for it in each.values()
    )


def paths(launches: Iterable[Any]) -> set[tuple[Any, ...]]:
    """The ways through a module's code: each kernel, with each of its switches."""
    found: set[tuple[Any, ...]] = set()
    for launch in launches:
        name = launch.kernel.fn.__name__
        named = zip(launch.kernel.arg_names, launch.args, strict=True)
        found |= {(name,), *((name, *it) for it in named if isinstance(it[1], bool))}
    return found
