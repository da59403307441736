"""Starts and drives vLLM, with or without kernfit."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

from kernfit.templates._engines.choice import VARIABLE
from kernfit.templates._engines.vllm.pages import pages_in

# Loopback only, and nothing is reported or downloaded.
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# With these, vLLM needs none of FlashInfer, DeepGEMM and CuTe.
LEAN_VARIABLES = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
LEAN = {
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
    "gdn_prefill_backend": "triton",
    "kernel_config": {
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
    },
}


def start(model: str, **options: Any) -> Any:
    """`options` are those of `vllm.LLM`. KERNFIT_KERNELS says whether kernfit serves it."""
    os.environ.update(QUIET | LEAN_VARIABLES)
    # vLLM calls it, and torch 2.11 lacks it.
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)
    from vllm import LLM

    return LLM(model, **LEAN | options).llm_engine


def in_own_process(kernels: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A process takes up the plug-in for good. Without `kernels` it runs the stock engine."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, {VARIABLE: kernels}):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()


def scheduler_of(engine: Any) -> Any:
    return engine.engine_core.engine_core.scheduler


def pages_of(engine: Any) -> set[str]:
    """What kernfit keeps in the pages of the layers that it serves. Empty if it serves none."""
    return set().union(*engine.collective_rpc(_pages_of_rank))


def _pages_of_rank(worker: Any) -> set[str]:
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return {type(it).__name__ for it in map(pages_in, layers) if it}


def add_request(engine: Any, name: str, prompt: list[int], **sampling: Any) -> None:
    """Greedy, and as long as `max_tokens` says."""
    from vllm import SamplingParams

    options = SamplingParams(
        temperature=0, ignore_eos=True, detokenize=False, **sampling
    )
    engine.add_request(name, {"prompt_token_ids": prompt}, options)
