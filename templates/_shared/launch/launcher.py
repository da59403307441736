"""Compiles a plan for a GPU, and replays it with little host time."""

import functools
from typing import Any

import torch

from ..private_torch import current_device, current_stream
from ..private_triton import STREAM, OutOfResources, TooManyThreads, load, profiled
from ..signature import Tensors
from .card import card_of
from .compiler import compile_here, fitted
from .plan import Buffer, DoesNotFit, Launch, Plan
from .threads import load_ahead

Results = list[torch.Tensor | None]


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
            if len(plan.launches) > 1:
                load_ahead(plan.launches, device, self._prepare)
            self.steps = [self._prepare(launch) for launch in plan.launches]

    def _prepare(self, launch: Launch) -> tuple[Any, Any, list[Any], list[Any]]:
        build = functools.partial(compile_here, launch, self.index)
        compiled = fitted(launch, build, card_of(self.device).shared_memory)
        try:
            run, hooked, head = load(compiled, launch.programs)
        except (OutOfResources, TooManyThreads) as problem:
            raise DoesNotFit(str(problem)) from problem
        addresses = [
            (position, arg.slot, arg.offset)
            for position, arg in enumerate(launch.args, len(head))
            if isinstance(arg, Buffer)
        ]
        return run, hooked, [*head, *launch.args], addresses

    def __call__(self, tensors: Tensors, pointers: list[int]) -> Results:
        """`pointers`, the addresses of the tensors, grows by those of the results."""
        device, plan = self.device, self.plan
        results: Results = []
        for it in plan.results:
            # A size given by keyword is parsed a microsecond sooner.
            result = it and torch.empty(size=it.shape, dtype=it.dtype, device=device)
            results.append(result)
            pointers.append(0 if result is None else result.data_ptr())
        if plan.workspace:
            workspace = torch.empty(plan.workspace, dtype=torch.uint8, device=device)
            pointers.append(workspace.data_ptr())
        else:
            pointers.append(0)
        if current_device() == self.index:
            self.replay(pointers)
        else:
            with torch.cuda.device(device):
                self.replay(pointers)
        return results

    def replay(self, pointers: list[int]) -> None:
        """Launch on the current stream, given the address of each slot."""
        stream = current_stream(self.index)
        slowly = profiled()
        for run, hooked, template, addresses in self.steps:
            args = template.copy()
            args[STREAM] = stream
            for position, slot, offset in addresses:
                args[position] = pointers[slot] + offset
            if slowly:
                hooked(args)
            else:
                run(*args)
