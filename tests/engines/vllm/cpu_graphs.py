"""CUDA graphs on a CPU. A replay repeats the captured operations and launches on the same memory."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

LAUNCH = InterpretedFunction.run


class Recorder(TorchDispatchMode):
    """One for all graphs, as vLLM ends one and begins the next inside an operation."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            operation.namespace == "vllm"
        ):  # a graph holds its launches, and none of its Python
            with self:
                return operation._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a wait"
        return Graph.capturing.record(operation, args, kwargs)


class Graph:
    recorder, capturing, replays = Recorder(), None, 0

    def __init__(self):
        self.steps = []

    def record(self, function, args, kwargs):
        Graph.capturing = None
        try:
            result = function(*args, **kwargs)
        finally:
            Graph.capturing = self
        self.steps.append((function, args, kwargs, tree_leaves(result)))
        return result

    def capture_begin(self, pool=None):
        Graph.capturing = self
        Graph.recorder.__enter__()

    def capture_end(self):
        Graph.recorder.__exit__(None, None, None)
        Graph.capturing = None

    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, results in self.steps:
            again = tree_leaves(function(*args, **kwargs))
            for old, new in zip(results, again, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def reset(self):
        self.steps.clear()


def launch(*args, **kwargs):
    if Graph.capturing is None:
        return LAUNCH(*args, **kwargs)
    with _disable_current_modes():
        return Graph.capturing.record(LAUNCH, args, kwargs)


@contextlib.contextmanager
def capture(graph, *_, **__):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    torch.cuda.is_current_stream_capturing = lambda: Graph.capturing is not None
    InterpretedFunction.run = launch
