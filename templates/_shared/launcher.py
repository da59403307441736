"""Compiles a plan for a GPU, and replays it with little host time."""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from .card import card_of
from .plan import Buffer, DoesNotFit, Launch, Plan
from .signature import Tensors

Results = list[torch.Tensor | None]


def fitted(launch: Launch, build: Callable[..., Any], shared_memory: int) -> Any:
    """Compile with the deepest pipeline, up to the one asked for, that fits."""
    for stages in range(launch.options.get("num_stages", 3), 0, -1):
        compiled = build(**launch.options | {"num_stages": stages})
        if compiled.metadata.shared <= shared_memory:
            return compiled
    raise DoesNotFit(
        f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory; "
        f"the card has {shared_memory}"
    )


def allocate(plan: Plan, device: torch.device) -> Results:
    return [
        it and torch.empty(it.shape, dtype=it.dtype, device=device)
        for it in plan.results
    ]


class Launcher:
    """A plan's compiled kernels with all arguments but the addresses filled in.

    Triton rechecks nothing here, so a launcher serves only calls with the facts that
    its plan was made from.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device, self.index = plan, device, device.index
        with torch.cuda.device(device):
            self.steps = [self._prepare(launch) for launch in plan.launches]

    def _prepare(self, launch: Launch) -> tuple[Any, list[Any], list[Any]]:
        def build(**options: Any) -> Any:
            return launch.kernel.warmup(*launch.args, grid=(1,), **options)

        compiled = fitted(launch, build, card_of(self.device).shared_memory)
        try:
            runner = compiled[launch.programs, 1, 1]
        except OutOfResources as problem:
            raise DoesNotFit(str(problem)) from problem
        addresses = [
            (position, arg.slot, arg.offset)
            for position, arg in enumerate(launch.args)
            if isinstance(arg, Buffer)
        ]
        return runner, list(launch.args), addresses

    def __call__(self, tensors: Tensors, pointers: list[int]) -> Results:
        if torch._C._cuda_getDevice() != self.index:
            with torch.cuda.device(self.device):
                return self._launch(pointers)
        return self._launch(pointers)

    def _launch(self, pointers: list[int]) -> Results:
        plan = self.plan
        results = allocate(plan, self.device)
        pointers = pointers + [0 if it is None else it.data_ptr() for it in results]
        if plan.workspace:
            workspace = torch.empty(
                plan.workspace, dtype=torch.uint8, device=self.device
            )
            pointers.append(workspace.data_ptr())
        else:
            pointers.append(0)
        self.replay(pointers)
        return results

    def replay(self, pointers: list[int]) -> None:
        """Launch on the current stream, given the address of each slot."""
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        for runner, template, addresses in self.steps:
            args = template.copy()
            for position, slot, offset in addresses:
                args[position] = pointers[slot] + offset
            runner(*args, stream=stream)
