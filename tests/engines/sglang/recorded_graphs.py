"""Stands in for CUDA graphs, under SGLang's own runners of them.

As on a GPU, a replay runs none of the captured Python. It repeats the operations and launches
on the tensors that they had, with the numbers that they had. A capture must not read a tensor.
"""

import contextlib
from functools import partial

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import (
    decode_cuda_graph_runner,
    prefill_cuda_graph_runner,
)
from sglang.srt.runtime_context import get_exec
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class Graph(TorchDispatchMode):
    capturing = None
    replays = 0

    def __init__(self):
        super().__init__()
        self.steps = []

    def capture_begin(self, **_):
        Graph.capturing = self.__enter__()

    def capture_end(self):
        Graph.capturing = self.__exit__(None, None, None)

    def replay(self):
        Graph.replays += 1
        for step in self.steps:
            step()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        waits = {torch.Tag.data_dependent_output} & set(operation.tags)
        assert not waits, f"{operation} would wait for the GPU during a capture"
        call = partial(operation, *arguments, **keywords or {})
        results = call()
        if "empty" in operation.name():
            self.steps.append(partial(_spoil, results))
        elif not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.steps.append(partial(_repeat, call, results))
        return results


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
    if Graph.capturing:
        Graph.capturing.steps.append(call)
    with _disable_current_modes():
        return call()


@contextlib.contextmanager
def capturing(cuda_graph, **_):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def stand_in():
    launch = InterpretedFunction.run
    InterpretedFunction.run = lambda *arguments, **keywords: as_one_step(
        partial(launch, *arguments, **keywords)
    )
    torch.cuda.CUDAGraph, torch.cpu.graph = Graph, capturing
    torch.cpu.graph_pool_handle = lambda: (0, 0)
    torch.cpu.is_current_stream_capturing = lambda: False
    # Nemotron's graphs break at an operator that SGLang registers for CUDA alone.
    on_cuda = partial(
        torch.ops.sglang.nemotron_mamba2_with_output.default.redispatch,
        torch.DispatchKeySet(torch.DispatchKey.CUDA),
    )
    torch.library.impl("sglang::nemotron_mamba2_with_output", "cpu", on_cuda)
    parallel_state.get_current_device_stream_fast = torch.cpu.current_stream
    for it in (cuda_graph_setup, decode_cuda_graph_runner, prefill_cuda_graph_runner):
        it.get_available_gpu_memory = lambda *_, **__: 1


def capture(runner, batches, prefills):
    """For steps of these numbers of requests, and for prefills of these numbers of tokens."""
    stand_in()
    runner.device = torch.device(
        "cpu"
    )  # SGLang looks for the string, to capture nothing
    config = get_exec().graph.cuda_graph_config
    config.decode.backend, config.prefill.backend = "full", "breakable"
    config.decode.bs, config.decode.max_bs = batches, max(batches)
    config.prefill.bs, config.prefill.max_bs = prefills, max(prefills)
    runner.graph_shared_output = (
        cuda_graph_setup.GraphSharedOutput.create_for_model_runner(runner)
    )
    runner.prefill_cuda_graph_runner = cuda_graph_setup.capture_prefill_graph(
        model_runner=runner, eager_runner=runner.eager_runner
    ).runner
    runner.decode_cuda_graph_runner = cuda_graph_setup.capture_decode_graph(
        model_runner=runner
    ).runner
