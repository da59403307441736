"""CUDA graphs on a CPU, for the engines' own runners of them.

As on a GPU, a replay runs none of the captured Python. It repeats the operations and launches
on the tensors that they had, with the numbers that they had. A capture must not read a tensor.
"""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

LAUNCH = InterpretedFunction.run


class Recorder(TorchDispatchMode):
    """One for all graphs, as an engine may end one and begin the next inside an operation."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation.namespace == "vllm":  # these are Python around the launches
            with self:
                return operation._op_dk(torch.DispatchKey.CPU, *arguments, **keywords)
        waits = torch.Tag.data_dependent_output in operation.tags
        assert not waits, f"{operation} would wait for the GPU during a capture"
        call = partial(operation, *arguments, **keywords)
        results = call()
        if "empty" in operation.name():
            Graph.capturing.steps.append(partial(_spoil, results))
        elif (
            torch.Tag.inplace_view not in operation.tags
        ):  # a view such as `to` may copy
            Graph.capturing.steps.append(partial(_repeat, call, results))
        return results


class Graph:
    recorder, capturing, replays = Recorder(), None, 0

    def __init__(self):
        self.steps = []

    def capture_begin(self, **_):
        Graph.capturing = self
        Graph.recorder.__enter__()

    def capture_end(self):
        Graph.recorder.__exit__(None, None, None)
        Graph.capturing = None

    def replay(self):
        Graph.replays += 1
        for step in self.steps:
            step()

    def reset(self):
        self.steps.clear()


def _spoil(tensor):
    if tensor.is_floating_point():
        tensor.data.fill_(torch.nan)


def _repeat(call, results):
    with torch.inference_mode():
        for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


def as_one_step(call):
    """Runs it now, and at each replay of a graph that is being captured."""
    if Graph.capturing is None:
        return call()
    Graph.capturing.steps.append(call)
    with _disable_current_modes():
        return call()


@contextlib.contextmanager
def capturing(cuda_graph, *_, **__):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def stand_in():
    InterpretedFunction.run = lambda *arguments, **keywords: as_one_step(
        partial(LAUNCH, *arguments, **keywords)
    )
    torch.cuda.CUDAGraph = Graph
