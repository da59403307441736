"""Every private name of vLLM that kernfit uses, and where in vLLM they hook in.

The other modules take vLLM's classes and functions from here, and use only those attributes
of its configs and layers that have no underscore.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import (
    get_conv_copy_spec,
    get_positional_copy_spec,
    is_conv_state_dim_first,
)
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import (
    GDNAttentionBackend,
    GDNAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import MambaSpec

from .pages import CachePages, pages_in

__all__ = [
    "AttentionMetadataBuilder",
    "GDNAttentionBackend",
    "GDNAttentionMetadataBuilder",
    "MambaBase",
    "MambaManager",
    "async_tensor_h2d",
    "current_platform",
    "envs",
    "get_forward_context",
    "is_conv_state_dim_first",
    "mamba_get_block_table_tensor",
]

_LAYERS = "vllm.model_executor.layers.mamba"
QWEN = f"{_LAYERS}.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
OLMO = f"{_LAYERS}.gdn.olmo_gdn_linear_attn:OlmoHybridGatedDeltaNetAttention"
KIMI = f"{_LAYERS}.gdn.kimi_gdn_linear_attn:KimiGatedDeltaNetAttention"
MAMBA2 = f"{_LAYERS}.mamba_mixer2:MambaMixer2"

# Functions that take a layer's pages for a convolution's window and a state.
STATE_COPIES = "vllm.v1.worker.mamba_utils:_get_mamba_gpu_state_copy_funcs"
QWEN_WARM_UP = "vllm.model_executor.warmup.qwen_triton_warmup:_is_qwen_gdn_layer"
BATCHING = (
    "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState.prepare_attn"
)

# Of each request in the batch that is being built, or None if there are none. The counts that
# builders are given miss the placeholders with which the scheduler pads a prompt of one token.
DRAFTS: ContextVar[Any] = ContextVar("drafts", default=None)


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def split_name(name: str) -> tuple[Any, str]:
    """The module or class that holds it, and its name there."""
    module, path = name.split(":")
    *owners, last = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), last


def override(layer: Any, **members: Any) -> None:
    """On this layer alone, whose class stays vLLM's."""
    for name, it in members.items():
        if not hasattr(layer, name):
            raise AttributeError(
                f"vLLM's {type(layer).__name__} has no {name} for kernfit to replace"
            )
        setattr(layer, name, it)


def hook_qwen(layer: Any, mix: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """vLLM's operation for a verify step gets the gate too. Here it takes every batch."""

    def whole(mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        mix(mixed_qkvz, ba, core_attn_out)

    def without_gate(mixed_qkv: Tensor, **_: Tensor) -> None:
        raise RuntimeError(
            f"vLLM would run its own kernels on {layer.prefix}, which kernfit serves. "
            f"The inputs are {mixed_qkv.dtype}; expected bfloat16, and a graph compiled with kernfit"
        )

    override(
        layer,
        enable_fused_gdn_spec_decode=True,
        _forward_core_fused_norm_packed=whole,
        _forward_core=without_gate,
    )


def hook_kimi(layer: Any, mix: Callable[..., None]) -> None:
    def whole(
        mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        mix(mixed_qkv, g2, g1, beta, core_attn_out)

    override(layer, _forward=eager_break_during_capture(whole))


def hook_mamba2(layer: Any, mix: Callable[[Tensor, Tensor], None]) -> None:
    def whole(projected_states: Tensor, output: Tensor) -> None:
        mix(projected_states, output)

    def with_gate(hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        gate, others = type(layer)._project_in(layer, hidden_states)
        return gate, torch.cat([gate, others], -1)

    override(layer, conv_ssm_forward=whole)
    override(layer.norm, forward=_normed_already)
    if len(layer.in_proj_groups) > 1:  # its parts are quantized differently
        override(layer, _project_in=with_gate)


def _normed_already(x: Tensor, gate: Tensor) -> Tensor:
    return x


def model_class(config: Any) -> Any:
    model = config.model_config
    return ModelRegistry.resolve_model_cls(model.architecture, model_config=model)[0]


@contextlib.contextmanager
def pages_of(model: Any, shapes: Any, dtypes: Any) -> Iterator[None]:
    """Meanwhile vLLM sizes its blocks for these states, and not for the model's own."""
    spec = MambaSpec(block_size=1, shapes=shapes, dtypes=dtypes)
    model.get_mamba_specs_from_config = lambda config: [spec]
    try:
        yield
    finally:
        del model.get_mamba_specs_from_config


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the function that it replaces first."""
    owner, function = split_name(name)
    stock = getattr(owner, function)
    setattr(
        owner, function, lambda *args, **keywords: wrapper(stock, *args, **keywords)
    )


def _noting_drafts(
    stock: Callable[..., Any],
    state: Any,
    input_batch: Any,
    *others: Any,
    **keywords: Any,
) -> Any:
    DRAFTS.set(input_batch.num_draft_tokens_per_req)
    return stock(state, input_batch, *others, **keywords)


def _state_copies(stock: Callable[..., Any], spec: Any, layer: Any, funcs: Any) -> Any:
    """A cache's row is copied as it is, and its ruler shifts by the accepted drafts."""
    if isinstance(pages_in(layer), CachePages):
        return get_positional_copy_spec, get_conv_copy_spec
    return stock(spec, layer, funcs)


def _unless_served(stock: Callable[..., Any], layer: Any) -> bool:
    return not pages_in(layer) and stock(layer)


@functools.cache
def hook_workers() -> None:
    """For the layers that kernfit does not serve, all stays as it was."""
    _wrap(BATCHING, _noting_drafts)
    _wrap(STATE_COPIES, _state_copies)
    _wrap(QWEN_WARM_UP, _unless_served)
