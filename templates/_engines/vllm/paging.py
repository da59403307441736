"""What a layer tells vLLM of its pages, and how it runs a mixer on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import private_vllm as vllm
from .batches import Backend
from .pages import CachePages, Pages
from .rehearsals import rehearsals


@dataclass(frozen=True)
class Deployment:
    """What all layers of a model share."""

    ops: ModuleType
    pages: Pages
    max_drafts: int
    max_sequences: int
    batch_invariant: bool
    first_layer: Any


class Bound(tuple[Tensor, ...]):
    """A layer's `kv_cache`. vLLM frees pages by dropping it, so nothing else may hold their views."""

    states: dict[str, Any]


class Paged:
    """One of vLLM's layers, on kernfit's terms."""

    operation: str  # the mixer's name

    def __init__(self, layer: Any, deployment: Deployment) -> None:
        self.layer, self.deployment, self.pages = layer, deployment, deployment.pages
        self.most_rehearsed = 0  # tokens

    def attach(self) -> None:
        layer = self.layer
        layer.kernfit_pages = pages = self.pages
        vllm.override(
            layer,
            get_attn_backend=lambda: Backend,
            # A mixer leaves a state only at a sequence's end, so the scheduler must cut there.
            get_cache_checkpoint_alignment=lambda: None,
            get_kv_cache_config=self._paging,
            bind_kv_cache=self._bind,
        )
        if isinstance(pages, CachePages):
            vllm.override(
                layer,
                get_state_shape=lambda: pages.shapes,
                get_state_dtype=lambda: pages.dtypes,
                # The layer's own would name the parts of a window and a state.
                get_kv_cache_spec=partial(vllm.MambaBase.get_kv_cache_spec, layer),
            )

    def run(
        self,
        tokens: Sequence[Tensor],
        weights: Sequence[Tensor | None],
        out: Tensor,
        **options: Any,
    ) -> None:
        """`tokens` and `out` start with `[1, T]`."""
        mixer = getattr(self.deployment.ops, self.operation)
        options["batch_invariant"] = self.deployment.batch_invariant
        batches = vllm.get_forward_context().attn_metadata or {}
        if batch := batches.get(self.layer.prefix):
            states = self.layer.kv_cache.states
            mixer(*tokens, *weights, **options, **states, **batch.keywords, out=out)
            return
        # The profiling run is the longest without a batch, and all layers share their kernels.
        is_first = self.layer is self.deployment.first_layer
        if is_first and out.shape[1] >= self.most_rehearsed:
            self.most_rehearsed = out.shape[1]
            options |= self._spare_states(out.device)
            limits = self.deployment.max_sequences, self.deployment.max_drafts > 0
            for T, keywords in rehearsals(out.shape[1], *limits, out.device):
                first = (it[:, :T] for it in tokens)
                mixer(*first, *weights, **options, **keywords, out=out[:, :T])
        out.zero_()

    def _paging(self, vllm_config: Any) -> Any:
        """With no pages for drafts, which are entries of the journal."""
        return vllm.MambaManager.layer_config(
            self.layer.get_kv_cache_spec(vllm_config),
            enable_prefix_caching=vllm_config.cache_config.enable_prefix_caching,
        )

    def _bind(self, kv_cache: Tensor) -> None:
        vllm.MambaBase.bind_kv_cache(self.layer, kv_cache)
        self.layer.kv_cache = bound = Bound(self.layer.kv_cache)
        bound.states = self.pages.states(bound)

    def _spare_states(self, device: torch.device) -> dict[str, Any]:
        shapes, dtypes = self.layer.get_state_shape(), self.layer.get_state_dtype()
        # Two rows beside the padding, so that they have a stride as real ones do.
        tensors = [
            torch.zeros(3, *shape, dtype=dtype, device=device)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        return self.pages.states(tensors)
