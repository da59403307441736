"""Which of SGLang's modes get a cache, which get plain pools, and which are left to it."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from ..._shared.journal import SHORT
from ..._shared.supported import LEAST_CAPABILITY
from . import private_sglang as sglang
from .layers import Mixer
from .private_sglang import option

# These run the layers, or address their states, in ways of their own.
UNSERVED = """
    enable_linear_replayssm enable_linear_replayssm_spec enable_mamba_cache_stochastic_rounding
    enable_unified_memory enable_nvidia_megakernel enable_amd_monokernel enable_torch_compile
    cuda_graph_persistence enable_two_batch_overlap enable_prefill_cp enable_layernorm_sp
    enable_attn_tp_input_scattered enable_paged_experts cpu_offload_gb enable_mis dllm_algorithm
    training_free_loop speculative_adaptive enable_multi_layer_eagle
""".split()
# These read the states.
READERS = """
    enable_hierarchical_cache enable_lmcache enable_flexkv enable_unified_cache_external_linker
    radix_cache_backend enable_int8_mamba_checkpoint
""".split()
DRAFTERS = ("EAGLE", "EAGLE3", "STANDALONE")  # NEXTN is another name of the first


def max_drafts() -> int:
    """SGLang also counts the token before them."""
    if option("speculative_algorithm") is None:
        return 0
    return sglang.max_speculative_num_draft_tokens() - 1


def reasons_for_pools(runner: Any) -> Iterator[str]:
    """Why the states must keep SGLang's layout."""
    yield from (_flag(it) for it in READERS if option(it))
    if option("disaggregation_mode") != "null":
        yield _given("disaggregation_mode")
    if (dtype := sglang.state_parameters(runner).dtype.temporal) != torch.float32:
        # A cache would take the memory that this was meant to save.
        yield f"states in {str(dtype).removeprefix('torch.')}"


def reasons_to_leave(
    runner: Any, mixers: Sequence[Mixer], drafters: Collection[Any]
) -> Iterator[str]:
    """The same on every rank, as all must size their pools alike."""
    yield from _of_device(runner)
    yield from (_flag(it) for it in UNSERVED if option(it))
    yield from (_given(it) for it in ("attn_cp_size", "dcp_size") if option(it) > 1)
    if option("offload_group_size") > 0:
        yield _given("offload_group_size")
    if sglang.require_mlp_sync():
        yield "batches that are padded across ranks, as by DP attention or --moe-a2a-backend"
    if option("cuda_graph_config").prefill.backend == "full":
        yield "--cuda-graph-backend-prefill full"
    if option("enable_deterministic_inference") and _cuts_prompts():
        # A sequence that is cut elsewhere gets other bits.
        yield (
            "--enable-deterministic-inference without --disable-radix-cache "
            "and --chunked-prefill-size -1"
        )
    recurrent = set(sglang.state_parameters(runner).layers)
    if any(recurrent.isdisjoint(it) for it in sglang.stages(runner)):
        yield "a stage of the pipeline has no recurrent layer"
    elif len(mixers) != sglang.count_recurrent_layers(runner.model):
        yield "some of its recurrent layers are of another class"
    yield from dict.fromkeys(filter(None, (it.flaw() for it in mixers)))
    if option("speculative_algorithm") is not None:
        yield from _of_drafts(runner, drafters)


def _of_device(runner: Any) -> Iterator[str]:
    if runner.device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return
    if runner.device != "cuda" or torch.version.hip:
        yield "the device is not a GPU of NVIDIA's"
        return
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < LEAST_CAPABILITY:
        yield f"the GPU's compute capability is {major}.{minor}"


def _of_drafts(runner: Any, drafters: Collection[Any]) -> Iterator[str]:
    if option("speculative_algorithm") not in DRAFTERS:
        yield _given("speculative_algorithm")
        return
    if option("speculative_eagle_topk") > 1:
        yield f"trees of drafts ({_given('speculative_eagle_topk')})"
    if max_drafts() >= SHORT:
        yield f"--speculative-num-draft-tokens above {SHORT}"
    if option("pp_size") > 1:
        yield f"drafts with {_given('pp_size')}"
    if not sglang.commits_drafts(runner):
        yield "drafts for a model without attention"
    if any(sglang.count_recurrent_layers(it.model) for it in drafters):
        yield "a draft model with recurrent layers"  # it would share the target's pools
    # Only a cache can take drafts back.
    yield from (f"drafts with {it}" for it in reasons_for_pools(runner))


def _cuts_prompts() -> bool:
    return (
        not option("disable_radix_cache") or (option("chunked_prefill_size") or 0) > 0
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(name: str) -> str:
    return f"{_flag(name)} {option(name)}"
