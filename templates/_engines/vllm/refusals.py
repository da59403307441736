"""What is left to vLLM, each with its reason."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernfit.templates._shared.journal import SHORT

from . import private_vllm as vllm
from .layers import Mixer
from .models import MIXERS

# Each proposes a chain, has it verified as a batch's last tokens, and has no recurrent layer.
DRAFTERS = ("mtp", "eagle", "eagle3", "ngram")
STATE_DTYPES = ("auto", "float32", "bfloat16", "float16")


def has_connector(config: Any) -> bool:
    """KV offloading has one too."""
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.kv_connector is not None


def of_modes(config: Any, mixer: type[Mixer]) -> Iterator[str]:
    model, cache = config.model_config, config.cache_config
    parallel = config.parallel_config
    if not vllm.current_platform.is_cuda():
        yield f"the platform is {vllm.current_platform.device_name}, not CUDA"
    if model.dtype != torch.bfloat16:
        yield f"the model's dtype is {model.dtype}, not bfloat16"
    if model.runner_type != "generate":
        yield f"the runner is {model.runner_type}"
    if cache.mamba_ssm_cache_dtype not in STATE_DTYPES:
        yield f"--mamba-ssm-cache-dtype is {cache.mamba_ssm_cache_dtype}"
    rounds_at_random = config.mamba_config.enable_stochastic_rounding
    flags = {
        "--use-replayssm": cache.use_replayssm,
        "--enable-mamba-cache-stochastic-rounding": rounds_at_random,
        "--monokernel": config.kernel_config.monokernel,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
    }
    yield from (f"{flag} is given" for flag, is_given in flags.items() if is_given)
    if not isinstance(config.additional_config, dict):
        yield "additional_config is no dict"
    if config.speculative_config is not None:
        yield from _of_drafts(config)
    if vllm.envs.VLLM_BATCH_INVARIANT:
        yield from _of_batch_invariance(config, mixer)


def _of_drafts(config: Any) -> Iterator[str]:
    if (method := config.speculative_config.method) not in DRAFTERS:
        yield f"the speculative method is {method}"
    if config.speculative_config.enable_adaptive_verification:
        yield "adaptive verification is on"
    if (count := config.num_spec_tokens_for_verification) >= SHORT:
        yield f"there are {count} drafts, and a cache holds {SHORT - 1}"
    if has_connector(config):
        yield "drafts need kernfit's cache, which a KV connector cannot read"


def _of_batch_invariance(config: Any, mixer: type[Mixer]) -> Iterator[str]:
    cuts = config.scheduler_config.enable_chunked_prefill
    if not mixer.has_batch_invariance:
        yield "VLLM_BATCH_INVARIANT is set, and vLLM has no such mode for this model"
    elif cuts or config.cache_config.enable_prefix_caching:
        # A last piece of a few tokens takes a step's algorithm, and so gets other bits.
        yield (
            "VLLM_BATCH_INVARIANT is set, and prompts may be cut; "
            "give --no-enable-chunked-prefill and --no-enable-prefix-caching"
        )


def of_layers(layers: Sequence[Any], mixer: type[Mixer]) -> Iterator[str]:
    """One layer's reason is enough: a model's pages are all of one kind."""
    for layer in layers:
        name = vllm.name_of(type(layer))
        reason = (
            mixer.refusal(layer) if MIXERS.get(name) is mixer else f"it is a {name}"
        )
        if reason:
            yield f"{layer.prefix} is not served, as {reason}"
            return
