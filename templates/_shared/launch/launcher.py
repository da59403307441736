"""Compiles a plan for a GPU, and replays it with little host time."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from ..private_torch import current_device, current_stream
from ..private_triton import (
    PROGRAMS,
    STREAM,
    OutOfResources,
    TooManyThreads,
    load,
    profiled,
)
from ..signature import Tensors
from .card import card_of
from .compiler import compile_here, fitted, identity
from .plan import Buffer, DoesNotFit, Launch, Plan
from .threads import load_ahead

Results = list[torch.Tensor | None]

_KERNELS: dict[Hashable, tuple[Any, Any, list[Any]]] = {}  # by card and identity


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
        self.steps = [self._prepare(launch) for launch in plan.launches]

    def _prepare(self, launch: Launch) -> tuple[Any, Any, list[Any], list[Any]]:
        key = self.index, identity(launch)
        if (loaded := _KERNELS.get(key)) is None:
            with torch.cuda.device(self.device):
                load_ahead(self.plan.launches, self.device, self._load)
                loaded = _KERNELS[key] = self._load(launch)
        run, hooked, head = loaded
        addresses = [
            (position, arg.slot, arg.offset)
            for position, arg in enumerate(launch.args, len(head))
            if type(arg) is Buffer
        ]
        template = [*head, *launch.args]
        template[PROGRAMS] = launch.programs
        return run, hooked, template, addresses

    def _load(self, launch: Launch) -> tuple[Any, Any, list[Any]]:
        build = functools.partial(compile_here, launch, self.index)
        compiled = fitted(launch, build, card_of(self.device).shared_memory)
        try:
            return load(compiled, launch.programs)
        except (OutOfResources, TooManyThreads) as problem:
            raise DoesNotFit(str(problem)) from problem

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
