"""One variant of a package on disk, with the means to call it."""

from collections.abc import Callable, Iterable
from typing import Any

from kernfit.cases import Case
from kernfit.loading import load_package
from kernfit.sampling import make_arguments
from kernfit.variants import Assumptions
from kernfit.verify.jobs import Job


class Subject:
    def __init__(self, job: Job) -> None:
        row = job.row()
        self.job, self.variant, self.tuned = job, row.variant, row.tuned
        self.source, self.assumptions = row.variant.source, row.variant.assumptions
        self.package = load_package(job.out)
        self.function = self.package.function(self.source.name)
        self.device = "cpu" if self.package.runtime("card").INTERPRETED else "cuda"

    def module(self, architecture: str) -> str:
        return f"{self.source.name}.{self.tuned.get(architecture, self.variant.name)}"

    def card(self, architecture: str, processors: int, shared_memory: int) -> Any:
        return self.package.runtime("card").Card(
            architecture, processors, shared_memory
        )

    def call(
        self, case: Case, assumptions: Assumptions | None = None
    ) -> tuple[Any, Any]:
        """The operation and its view of a call, made on tensors that hold no data."""
        assumptions = self.assumptions if assumptions is None else assumptions
        arguments = make_arguments(self.source, assumptions, case, "meta")
        return self.package.runtime("explain").call_of(self.function, **arguments)  # type: ignore[no-any-return]

    def planner(self, case: Case) -> Callable[[Any], Any]:
        """A function from a card to this variant's plan for the case."""
        operation, call = self.call(case)

        def plan(card: Any) -> Any:
            launch = self.package.module(self.module(card.architecture)).launch
            return operation.plan(launch, call, card)

        return plan


def paths(launches: Iterable[Any]) -> set[tuple[Any, ...]]:
    """The ways through a module's code: each kernel, with each of its switches."""
    found: set[tuple[Any, ...]] = set()
    for launch in launches:
        name = launch.kernel.fn.__name__
        named = zip(launch.kernel.arg_names, launch.args, strict=True)
        found |= {(name,), *((name, *it) for it in named if isinstance(it[1], bool))}
    return found
