"""Has SGLang's own runners capture graphs, on the stand-in for a CPU."""

from functools import partial

import cpu_graphs
import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import (
    decode_cuda_graph_runner,
    prefill_cuda_graph_runner,
)
from sglang.srt.runtime_context import get_exec


def stand_in():
    cpu_graphs.stand_in()
    torch.cpu.graph = cpu_graphs.capturing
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
