"""All that the plug-in imports from SGLang, and its private names. None is a stable interface."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from sglang.kernels.ops.attention.triton_gdn_fused_proj import (
    fused_qkvzba_split_reshape_cat,
)
from sglang.kernels.ops.mamba.mamba_state_scatter_triton import (
    track_mamba_states_all_layers,
)
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    HybridLinearAttnBackend,
    Mamba2AttnBackend,
    MambaAttnBackendBase,
)
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.attention.mamba.mamba2_metadata import Mamba2Metadata
from sglang.srt.layers.dp_attention import require_mlp_sync
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_batch_info import mamba_track_aligned_len
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    eager_on_graph,
)
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import (
    mamba_cache_chunk_size,
    max_speculative_num_draft_tokens,
)
from sglang.srt.utils.device import async_h2d
from torch import Tensor, nn

__all__ = [
    "HybridLinearAttnBackend",
    "Mamba2AttnBackend",
    "Mamba2Metadata",
    "MambaAttnBackendBase",
    "async_h2d",
    "eager_on_graph",
    "max_speculative_num_draft_tokens",
    "require_mlp_sync",
]

# Classes go by their names, so that no model's file is imported for another model.
QWEN3_5 = "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet"
QWEN3_NEXT = "sglang.srt.models.qwen3_next.Qwen3GatedDeltaNet"
KIMI = "sglang.srt.models.kimi_linear.KimiDeltaAttention"
MAMBA2 = "sglang.srt.layers.attention.mamba.mamba.MambaMixer2"
# Each model, with its recurrent layer. Other models use these layers too, beside states of their own.
MODELS = {
    f"sglang.srt.models.{model}": layer
    for model, layer in {
        "qwen3_5.Qwen3_5ForConditionalGeneration": QWEN3_5,
        "qwen3_5.Qwen3_5MoeForConditionalGeneration": QWEN3_5,
        "qwen3_5_text.Qwen3_5ForCausalLM": QWEN3_5,
        "qwen3_5_text.Qwen3_5MoeForCausalLM": QWEN3_5,
        "qwen3_next.Qwen3NextForCausalLM": QWEN3_NEXT,
        "kimi_linear.KimiLinearForCausalLM": KIMI,
        "nemotron_h.NemotronHForCausalLM": MAMBA2,
        "granitemoehybrid.GraniteMoeHybridForCausalLM": MAMBA2,
        "falcon_h1.FalconH1ForCausalLM": MAMBA2,
        "mamba2.Mamba2ForCausalLM": MAMBA2,
    }.items()
}

LOADS_MODEL = ModelRunner.load_model
# The target and its draft model are loaded, and their pools are not yet sized.
BEFORE_POOLS = ModelRunner.init_kv_cache_configurator
# These make the backends of a model with attention, and of any model.
WRAPS_BACKEND = attention_registry.attn_backend_wrapper
BUILDS_BACKENDS = attention_backend_setup.build_attention_backends

# Where the resolved value of each option is. The record of arguments has what the user typed.
_GROUPS = {
    "exec.mamba": "enable_linear_replayssm enable_linear_replayssm_spec "
    "enable_mamba_cache_stochastic_rounding enable_int8_mamba_checkpoint",
    "exec.kernel": "enable_nvidia_megakernel enable_amd_monokernel",
    "exec.graph": "enable_torch_compile cuda_graph_persistence cuda_graph_config",
    "exec.features": "enable_mis",
    "exec.overlap": "enable_two_batch_overlap",
    "exec.moe": "enable_paged_experts",
    "exec.offload": "cpu_offload_gb offload_group_size",
    "exec.dllm": "dllm_algorithm",
    "exec.deterministic": "enable_deterministic_inference",
    "memory": "enable_unified_memory disable_radix_cache enable_hierarchical_cache "
    "enable_lmcache enable_flexkv enable_unified_cache_external_linker "
    "radix_cache_backend",
    "model": "training_free_loop",
    "schedule": "chunked_prefill_size",
    "disagg": "disaggregation_mode",
    "parallel": "tp_rank pp_size attn_cp_size dcp_size enable_prefill_cp "
    "enable_layernorm_sp enable_attn_tp_input_scattered",
    "spec": "speculative_algorithm speculative_eagle_topk speculative_adaptive "
    "enable_multi_layer_eagle",
}
OPTIONS = {name: group for group, names in _GROUPS.items() for name in names.split()}


def option(name: str) -> Any:
    group, *path = OPTIONS[name].split(".")
    return attrgetter(".".join([*path, name]))(
        getattr(runtime_context, f"get_{group}")()
    )


def name_of(it: Any) -> str:
    """Of a class or function."""
    return f"{it.__module__}.{it.__qualname__}"


def call_after(function: Callable[..., Any], hook: Callable[..., Any]) -> None:
    """`hook` gets the result and the arguments. Unless it returns None, it replaces the result."""
    HookRegistry.register(name_of(function), hook, HookType.AFTER)


def is_hooked(function: Callable[..., Any]) -> bool:
    """SGLang goes on without a hook that it fails to apply."""
    return name_of(function) in HookRegistry._patched


def count_recurrent_layers(model: nn.Module) -> int:
    return sum(
        isinstance(it, RadixLinearAttention | MambaMixer2) for it in model.modules()
    )


def commits_drafts(runner: Any) -> bool:
    """Only the backend of a model with attention hears which drafts stand."""
    return runner.model_config.attention_arch != AttentionArch.SSM


def stages(runner: Any) -> list[range]:
    """The layers of each stage of the pipeline."""
    count, size = runner.model_config.num_hidden_layers, option("pp_size")
    return [range(*get_pp_indices(count, rank, size)) for rank in range(size)]


def state_parameters(runner: Any) -> Any:
    """The `layers`, `shape` and `dtype` of the pools."""
    return runner.kv_cache_configurator.mambaish_config.mamba2_cache_params


class _Reshaped:
    """A model's config, with other parameters for its pools."""

    def __init__(self, config: Any, parameters: Any) -> None:
        self._config, self.mamba2_cache_params = config, parameters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def reshape_pools(
    runner: Any, conv: tuple[int, ...], temporal: tuple[int, ...]
) -> None:
    """SGLang then budgets and allocates slots of these shapes, and no states for drafts."""
    configurator, stock = runner.kv_cache_configurator, state_parameters(runner)
    shape = replace(stock.shape, conv=[conv], temporal=temporal)
    configurator.mambaish_config = _Reshaped(
        configurator.mambaish_config, replace(stock, shape=shape)
    )
    configurator.allocate_intermediate_ssm = False


def pools(backend: Any) -> tuple[Tensor, Tensor]:
    """The convolution's and the recurrence's, each `[layers, slots, ...]`."""
    states = backend.state_pool.mamba_cache
    return states.conv[0], states.temporal


def copy_slots(
    conv: Tensor, temporal: Tensor, sources: Tensor, targets: Tensor, mask: Tensor
) -> None:
    """For all these layers in one launch, which is nearly free where `mask` is false."""
    track_mamba_states_all_layers(
        conv, temporal, sources, mask, targets, len(sources), check_freed_slots=True
    )


def with_backend(backends: Any, backend: Any) -> Any:
    """The result of BUILDS_BACKENDS, with another backend."""
    return attention_backend_setup.AttentionBackends(
        attn_backend=backend,
        prefill_attention_backend_str=backends.prefill_attention_backend_str,
        decode_attention_backend_str=backends.decode_attention_backend_str,
    )


def recurrent_backend() -> Any:
    """That of the forward pass under way."""
    backend = get_attn_backend()
    return getattr(backend, "linear_attn_backend", backend)


def _on_host(batch: Any, name: str, on_device: str) -> list[Any]:
    """The scheduler gives lists. Only a batch that was made up for a warm-up may lack them."""
    values = getattr(batch, name)
    return list(getattr(batch, on_device).tolist() if values is None else values)


def prefill_lengths(batch: Any) -> tuple[list[int], list[int], list[int | None]]:
    """For each request: its earlier tokens, its new ones, and after how many of
    these the radix cache wants its state."""
    earlier = _on_host(batch, "extend_prefix_lens_cpu", "extend_prefix_lens")
    lengths = _on_host(batch, "extend_seq_lens_cpu", "extend_seq_lens")
    if batch.mamba_track_mask is None or batch.mamba_track_seqlens is None:
        return earlier, lengths, [None] * len(lengths)
    mask = _on_host(batch, "mamba_prefill_track_mask_cpu", "mamba_track_mask")
    ends = _on_host(batch, "mamba_track_seqlens_cpu", "mamba_track_seqlens")
    chunk = mamba_cache_chunk_size()
    tracked = [
        mamba_track_aligned_len(end, start, chunk) if is_tracked else None
        for is_tracked, end, start in zip(mask, ends, earlier, strict=True)
    ]
    return earlier, lengths, tracked


def qwen_projections(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """qkvz and ba, from one product or on two streams where the layer can."""
    return layer._forward_input_proj(hidden_states)


def ungroup_qwen3_next(layer: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    """qkv, z, b and a. Its projections give them one key head after another."""
    sizes = layer.attn
    H, HV = sizes.num_k_heads, sizes.num_v_heads
    if HV // H in (1, 2, 4):  # the only groups that SGLang's kernel takes
        K, V = sizes.head_k_dim, sizes.head_v_dim
        return fused_qkvzba_split_reshape_cat(qkvz, ba, H, HV, K, V)
    *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
    return torch.cat([it.flatten(1) for it in qkv], 1), z, b, a
