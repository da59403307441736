"""What the mixers need to know of a batch, worked out once for all layers of a cache group."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import private_vllm as vllm
from .pages import MARKS, CachePages


@dataclass(frozen=True)
class Batch:
    keywords: dict[str, Any]  # of the mixers
    seq_lens: Tensor  # after this step
    standing: (
        Tensor | None
    )  # the drafts that the last step accepted, unless a copy took them up


class BatchBuilder(vllm.GDNAttentionMetadataBuilder):
    """Only a subclass of vLLM's own builders learns what was accepted. It needs nothing else of theirs.

    Results lie in buffers that stay, where full CUDA graphs read them. Nothing waits for the GPU.
    """

    # vLLM builds a batch for the first cache group, and has the others change its slots.
    supports_update_block_table = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
    ) -> None:
        vllm.AttentionMetadataBuilder.__init__(
            self, kv_cache_spec, layer_names, vllm_config, device
        )
        self.max_drafts = vllm_config.num_spec_tokens_for_verification
        self.copies_pages = vllm_config.cache_config.enable_prefix_caching
        # A group's layers have the same slots, so one layer's rulers serve them all.
        layers = vllm_config.compilation_config.static_forward_context
        self.keeps_rulers = layers[min(layer_names)]
        self.marks = torch.arange(MARKS, dtype=torch.int32, device=device)
        most = vllm_config.scheduler_config.max_num_seqs
        self.cu_seqlens, self.slots, self.drafts, self.standing, self.accepted = (
            torch.zeros(most + 1, dtype=torch.int32, device=device) for _ in range(5)
        )
        self.fresh = torch.zeros(most, dtype=torch.bool, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        **_: Any,
    ) -> Batch:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        cu_seqlens = self.cu_seqlens[: count + 1]
        lengths = cu_seqlens.copy_(common.query_start_loc[: count + 1]).diff()
        seq_lens = common.seq_lens[:count]
        keywords = {
            "cu_seqlens": cu_seqlens,
            "fresh": torch.eq(seq_lens, lengths, out=self.fresh[:count]),
            "max_length": int(common.max_query_len),
        }
        standing = None
        if self.max_drafts:
            keywords["drafts"], standing = self._drafts(count), self.standing[:count]
            if num_accepted_tokens is None:  # a graph's capture, or a replay on padding
                standing.zero_()
            else:  # vLLM counts the token before the drafts too
                torch.sub(num_accepted_tokens, 1, out=standing)
        batch = Batch(keywords, seq_lens, standing)
        return self.update_block_table(batch, common.block_table_tensor, None)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Batch:
        return self.build(0, common_attn_metadata)

    def update_block_table(
        self, metadata: Batch, blk_table: Tensor, slot_mapping: Tensor | None
    ) -> Batch:
        """The same batch, in this group's pages."""
        count = len(metadata.seq_lens)
        pages = vllm.mamba_get_block_table_tensor(
            blk_table[:count],
            metadata.seq_lens,
            self.kv_cache_spec,
            self.copies_pages,
            0,
        )[:, 0]
        own = {"slots": torch.sub(pages, 1, out=self.slots[:count])}
        if metadata.standing is not None:
            own["accepted"] = self._accepted(pages, metadata.standing)
        return replace(metadata, keywords=metadata.keywords | own)

    def _drafts(self, count: int) -> Tensor:
        counts = np.zeros(count, np.int32)
        if (proposed := vllm.DRAFTS.get()) is not None:
            counts[: len(proposed)] = proposed  # a graph's padding follows
        return vllm.async_tensor_h2d(counts, out=self.drafts[:count])

    def _accepted(self, pages: Tensor, standing: Tensor) -> Tensor:
        """Reads the rulers, and sets them for this step's drafts."""
        if not self.copies_pages:
            return standing
        rulers = CachePages.rulers(self.keeps_rulers.kv_cache)
        accepted = torch.add(
            rulers[pages, 0], standing, out=self.accepted[: len(pages)]
        )
        rulers[pages] = self.marks
        return accepted


class Backend(vllm.GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "KERNFIT"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
