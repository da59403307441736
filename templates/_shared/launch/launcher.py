"""Compiles a plan for a GPU, and replays it with little host time."""

import functools
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from ..signature import Tensors
from .card import card_of
from .compiler import compile_here, fitted
from .plan import Buffer, DoesNotFit, Launch, Plan
from .threads import load_ahead

Results = list[torch.Tensor | None]
HOOKS = triton.knobs.runtime
OLDEST = triton.__version__.startswith("3.6.")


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
            hooked = compiled[launch.programs, 1, 1]  # loads it, and keeps it alive
        except OutOfResources as problem:
            raise DoesNotFit(str(problem)) from problem
        run, unwrapped = compiled.run, []
        if isinstance(run, functools.partial):
            # Triton refuses too many threads once, then leaves a launcher that raises.
            raise DoesNotFit(
                f"{compiled.name} needs more threads than the card gives it"
            )
        if (
            OLDEST
            and getattr(run, "global_scratch_size", 1) == 0 == run.profile_scratch_size
        ):
            # Straight to the C function, past a wrapper that would only add these.
            unwrapped = [run.launch_cooperative_grid, run.launch_pdl, None, None]
            run = run.launch
        # The grid, the stream, the kernel, and no hooks.
        head = [launch.programs, 1, 1, 0, compiled.function, *unwrapped]
        head += [compiled.packed_metadata, None, None, None]
        addresses = [
            (position, arg.slot, arg.offset)
            for position, arg in enumerate(launch.args, len(head))
            if isinstance(arg, Buffer)
        ]
        return (
            run,
            lambda args: hooked(*args[len(head) :], stream=args[3]),
            [*head, *launch.args],
            addresses,
        )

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
        if torch._C._cuda_getDevice() == self.index:
            self.replay(pointers)
        else:
            with torch.cuda.device(device):
                self.replay(pointers)
        return results

    def replay(self, pointers: list[int]) -> None:
        """Launch on the current stream, given the address of each slot."""
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        # Set by profilers, which need Triton's slow path.
        hook = HOOKS.launch_enter_hook
        profiled = getattr(hook, "calls", hook)
        for run, hooked, template, addresses in self.steps:
            args = template.copy()
            args[3] = stream
            for position, slot, offset in addresses:
                args[position] = pointers[slot] + offset
            if profiled:
                hooked(args)
            else:
                run(*args)
