"""Compiles a plan for a GPU, and replays it with little host time."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from ..private_torch import current_device, current_stream, empty_on_gpu
from ..private_triton import (
    PROGRAMS,
    STREAM,
    OutOfResources,
    TooManyThreads,
    load,
    profiled,
)
from ..signature import Result, Tensors
from .compiler import compile_here, fitted, identity
from .gpu import gpu_of
from .plan import Buffer, DoesNotFit, Launch, Plan
from .threads import load_ahead

Results = list[torch.Tensor | None]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Loaded = tuple[Any, Any, list[Any]]
Step = tuple[Any, Any, list[Any], list[tuple[int, int, int]]]

# By GPU and identity. For one that does not fit, the reason.
_KERNELS: dict[Hashable, Loaded | str] = {}


def allocate(plan: Plan, device: torch.device) -> Results:
    return [
        it and torch.empty(it.shape, dtype=it.dtype, device=device)
        for it in plan.results
    ]


def _layout(result: Result) -> Layout:
    """With the strides that `torch.empty` gives."""
    strides, step = [], 1
    for size in reversed(result.shape):
        strides.append(step)
        step *= size or 1
    return tuple(result.shape), tuple(strides[::-1]), result.dtype


def _loaded(launch: Launch, plan: Plan, device: torch.device) -> Loaded:
    key = device.index, identity(launch)
    if (loaded := _KERNELS.get(key)) is None:
        with torch.cuda.device(device):
            load_ahead(plan.launches, device, functools.partial(_load, device=device))
            try:
                loaded = _KERNELS[key] = _load(launch, device)
            except DoesNotFit as unfit:
                _KERNELS[key] = str(unfit)
                raise
    if isinstance(loaded, str):
        raise DoesNotFit(loaded)
    return loaded


def _load(launch: Launch, device: torch.device) -> Loaded:
    build = functools.partial(compile_here, launch, device.index)
    compiled = fitted(launch, build, gpu_of(device).shared_memory)
    try:
        return load(compiled, launch.programs)
    except (OutOfResources, TooManyThreads) as problem:
        raise DoesNotFit(str(problem)) from problem


def _step(launch: Launch, loaded: Loaded) -> Step:
    run, hooked, head = loaded
    addresses = [
        (position, arg.operand, arg.offset)
        for position, arg in enumerate(launch.args, len(head))
        if type(arg) is Buffer
    ]
    template = head + [0 if type(it) is Buffer else it for it in launch.args]
    template[PROGRAMS] = launch.programs
    return run, hooked, template, addresses


@dataclass(init=False, repr=False, eq=False)
class Launcher:
    """A plan's compiled kernels with all arguments but the addresses filled in.

    Triton rechecks nothing here, so a launcher serves only calls with the facts that
    its plan was made from. One that a shortcut makes has these fields, and no `plan`.
    """

    device: torch.device
    index: int
    steps: list[Step]
    layouts: list[Layout | None]

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device, self.index = plan, device, device.index
        self.steps = [_step(it, _loaded(it, plan, device)) for it in plan.launches]
        workspace = Result((plan.workspace,), torch.uint8) if plan.workspace else None
        self.layouts = [it and _layout(it) for it in (*plan.results, workspace)]

    def __call__(self, tensors: Tensors, pointers: list[int]) -> Results:
        """`pointers`, the addresses of the tensors, grows by those of the results."""
        if current_device() != self.index:
            with torch.cuda.device(self.device):
                return self(tensors, pointers)
        made: Results = []
        for layout in self.layouts:
            tensor = layout and empty_on_gpu(*layout)
            made.append(tensor)
            pointers.append(0 if tensor is None else tensor.data_ptr())
        self.replay(pointers)
        del made[-1]  # the workspace
        return made

    def replay(self, pointers: list[int]) -> None:
        """Launch on the current stream, given the address of each operand."""
        stream = current_stream(self.index)
        slowly, held = profiled(), []
        for run, hooked, template, addresses in self.steps:
            args = template.copy()
            args[STREAM] = stream
            for position, operand, offset in addresses:
                args[position] = pointers[operand] + offset
            held.append(hooked(args) if slowly else run(*args))
