"""Takes over all recurrent layers of a model that vLLM has loaded, or none."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..choice import chosen_ops, chosen_package
from . import private_vllm as vllm
from . import refusals
from .layers import Mixer
from .models import mixer_of, sizes_of
from .pages import CachePages, Pages, PoolPages, pages_in
from .paging import Deployment
from .plugin import LOG, leave


def take_over(config: Any, size_blocks: Callable[[], None]) -> None:
    """`size_blocks` is vLLM's next step, which makes a page of attention as large as a state."""
    modules = config.compilation_config.static_forward_context.values()
    layers = [it for it in modules if isinstance(it, vllm.MambaBase)]
    if any(map(pages_in, layers)):
        return  # an earlier call has sized the blocks too
    model = vllm.model_class(config)
    mixer = mixer_of(model)
    if mixer is None:
        reasons = [f"{model.__name__} is not a model that it serves"]
    elif not layers and config.parallel_config.pipeline_parallel_size == 1:
        reasons = ["it has no recurrent layer"]
    else:
        reasons = [
            *refusals.of_modes(config, mixer),
            *refusals.of_layers(layers, mixer),
        ]
    if mixer is None or reasons:
        leave("; ".join(reasons))
        size_blocks()
        return

    ops = chosen_ops(mixer.operation)
    pages = _pages(config, ops, model, mixer)
    deployment = Deployment(
        ops,
        pages,
        config.num_spec_tokens_for_verification,
        config.scheduler_config.max_num_seqs,
        vllm.envs.VLLM_BATCH_INVARIANT,
        next(iter(layers), None),
    )
    if isinstance(pages, PoolPages):
        size_blocks()  # for the stock layers, as a connector's peer may have those
        _convert(layers, mixer, deployment)
    else:
        _convert(layers, mixer, deployment)
        with vllm.pages_of(model, pages.shapes, pages.dtypes):
            size_blocks()
    # The layers trace to other graphs, which torch.compile's cache must keep apart.
    config.additional_config = config.additional_config | {"kernfit": True}
    LOG.info(
        "kernfit serves %d layers of %s with the kernels of %s, on %s",
        len(layers),
        model.__name__,
        chosen_package(),
        pages,
    )


def _pages(config: Any, ops: ModuleType, model: Any, mixer: type[Mixer]) -> Pages:
    channels_first = vllm.is_conv_state_dim_first()
    drafts = config.num_spec_tokens_for_verification
    # A cache holds fp32. In place of 16-bit states, under half as many would fit.
    is_larger = model.get_mamba_state_dtype_from_config(config)[1] != torch.float32
    # With beta up to 2 a step reads all of the cache, and is slower than one on pools.
    text = config.model_config.hf_text_config
    is_slower = getattr(text, "linear_allow_neg_eigval", False)
    if not drafts and (refusals.has_connector(config) or is_larger or is_slower):
        return PoolPages(channels_first)
    *heads, width = sizes_of(model, config)
    options = {"width": width, "max_drafts": drafts, "dtype": torch.bfloat16}
    cache = mixer.new_cache(
        ops, 1, *heads, **options, compact=not is_slower, device="meta"
    )
    return CachePages(cache, channels_first)


def _convert(layers: list[Any], mixer: type[Mixer], deployment: Deployment) -> None:
    vllm.hook_workers()
    for layer in layers:
        mixer(layer, deployment).attach()
