"""SGLang's backends for recurrent layers, on our mixers.

What a forward pass needs is made once, on the device, and all of its layers share it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from . import pages
from . import private_sglang as sglang
from .cuts import PADDING, Pieces, cut
from .layers import Mixer

Keywords = dict[str, Any]  # of a mixer's serving call


@dataclass(frozen=True)
class Served:
    mixers: Mapping[Any, Any]  # by their layers
    blank: Any  # a cache of one row, or None for plain pools
    batch_invariant: bool


@dataclass(frozen=True)
class Prefill:
    heads: Keywords
    tails: Keywords | None
    places: Tensor | slice  # of the tails' tokens
    tracked: Tensor | None  # a mask of the requests whose states the radix cache wants


class RecurrentBackend(sglang.Mamba2AttnBackend):
    """For the delta rules too. It inherits the buffers of CUDA graphs, and Mamba-2's models check its class."""

    def __init__(self, runner: Any, served: Served) -> None:
        sglang.MambaAttnBackendBase.__init__(self, runner)
        self._served = served
        self._conv, self._temporal = sglang.pools(self)
        self._caches = served.blank and [
            pages.cache_on(served.blank, it) for it in self._temporal
        ]
        self._accepted: Any = served.blank and pages.accepted_in(self._conv)
        self._prefill: Prefill | None = None
        self._call: Keywords = {}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """For a pass outside a full CUDA graph. SGLang's own would wait for the GPU."""
        mode, count = forward_batch.forward_mode, forward_batch.batch_size
        slots = self.req_to_token_pool.get_mamba_indices(forward_batch.req_pool_indices)
        verifies = mode.is_target_verify()
        length = forward_batch.spec_info.draft_token_num if verifies else 1
        if mode.is_extend_without_speculative():
            earlier, lengths, tracked = sglang.prefill_lengths(forward_batch)
            self._prefill = self._plan(forward_batch, slots, earlier, lengths, tracked)
            edges, prefills = self._prefill.heads["cu_seqlens"], lengths
        else:
            edges = torch.arange(
                0, count * length + 1, length, dtype=torch.int32, device=self.device
            )
            prefills = []
        self.forward_metadata = sglang.Mamba2Metadata(
            query_start_loc=edges,
            mamba_cache_indices=slots,
            mamba_track_indices=forward_batch.mamba_track_indices,
            num_prefills=len(prefills),
            num_prefill_tokens=sum(prefills),
            num_decodes=0 if prefills else count,
            is_target_verify=verifies,
            draft_token_num=length,
        )

    def forward(
        self,
        mixer: Any,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_id: int,
        forward_batch: Any,
        mup_vector: Tensor | None = None,
        use_triton_causal_conv: bool = False,
    ) -> Tensor:
        ours = self._served.mixers[mixer]
        y = ours.forward(hidden_states, layer_id, forward_batch, mup_vector)
        if output is not None:
            output[: len(y)].copy_(y)
        return y

    def mix(
        self, mixer: Mixer, layer_id: int, batch: Any, tokens: tuple[Tensor, ...]
    ) -> Tensor:
        y = torch.empty_like(tokens[1], memory_format=torch.contiguous_format)
        if batch.forward_mode.is_extend_without_speculative():
            _mix_between_graphs(mixer, layer_id, y, *tokens)
        else:
            self.mix_into(y, mixer, layer_id, tokens, batch.mamba_track_mask)
        return y

    @torch.no_grad()
    def mix_into(
        self,
        y: Tensor,
        mixer: Mixer,
        layer_id: int,
        tokens: tuple[Tensor, ...],
        tracked: Tensor | None,
    ) -> None:
        """`tracked` is a mask of the steps whose states the radix cache wants."""
        metadata, index = self.forward_metadata, self.state_layer_indices[layer_id]
        prefill = self._prefill if metadata.num_prefills else None
        if index == 0:
            self._call = self._first_call(prefill)
        # A graph of prefills has room for more tokens.
        count = (
            metadata.num_prefill_tokens
            + metadata.num_decodes * metadata.draft_token_num
        )
        if count < y.shape[1]:
            y[:, count:].zero_()
            y, tokens = y[:, :count], tuple(it[:, :count] for it in tokens)
        states = self._states(mixer, layer_id, index)
        mixer(tokens, **self._call, **states, out=y)
        if prefill and prefill.tails:
            self._track(slice(index, index + 1), prefill.tracked)
            tails = tuple(it[:, prefill.places] for it in tokens)
            y[:, prefill.places] = mixer(tails, **prefill.tails, **states)
        elif index == len(self._temporal) - 1 and not metadata.is_target_verify:
            self._track(slice(None), prefill.tracked if prefill else tracked)

    def commit(self, slots: Any, accepted: Tensor, tracked: Tensor | None) -> None:
        """How many of each request's drafts stand, and how many do in the radix cache's copy, or -1 for none."""
        rows = slots.working[: len(accepted)].clamp(min=0)  # slot 0 is nobody's
        if tracked is not None:
            self._accepted[rows] = tracked.int()  # for the copy to take along
            targets = slots.track[: len(accepted)]
            sglang.copy_slots(self._conv, self._temporal, rows, targets, tracked >= 0)
        self._accepted[rows] = accepted.int()

    def _plan(
        self,
        batch: Any,
        slots: Tensor,
        earlier: list[int],
        lengths: list[int],
        tracked: list[int | None],
    ) -> Prefill:
        heads, tails, places = cut(lengths, tracked)
        # The last entry is what PADDING picks.
        slots = torch.nn.functional.pad(_live(slots), (0, 1), value=-1)

        def keywords(pieces: Pieces) -> Keywords:
            return {
                "slots": slots[self._to_device(pieces.requests, torch.int64)],
                "cu_seqlens": self._to_device([0, *accumulate(pieces.lengths)]),
                "max_length": max(pieces.lengths),
            }

        fresh = [it != PADDING and not earlier[it] for it in heads.requests]
        is_one_run = len(tails.requests) == 1
        return Prefill(
            keywords(heads) | {"fresh": self._to_device(fresh, torch.bool)},
            keywords(tails) if places else None,
            (
                slice(places[0], places[-1] + 1)
                if is_one_run
                else self._to_device(places, torch.int64)
            ),
            batch.mamba_track_mask if set(tracked) != {None} else None,
        )

    def _first_call(self, prefill: Prefill | None) -> Keywords:
        """Made by the first layer, so that a graph holds it and it follows SGLang's copies and commits."""
        metadata = self.forward_metadata
        if prefill:
            call = dict(prefill.heads)
        else:
            length, slots = metadata.draft_token_num, metadata.mamba_cache_indices
            call = {
                "slots": _live(slots),
                "cu_seqlens": metadata.query_start_loc,
                "max_length": length,
            }
            if length > 1:
                call["drafts"] = torch.full_like(slots, length - 1)
        if self._caches and self._served.blank.max_drafts:
            call["accepted"] = self._accepted[call["slots"]]
        return call

    def _states(self, mixer: Mixer, layer_id: int, index: int) -> Keywords:
        keywords = {"batch_invariant": self._served.batch_invariant}
        if self._caches:
            return keywords | {"cache": self._caches[index]}
        # This also waits for a layer that is on its way from the host.
        pools = self.state_layer_cache(layer_id)
        conv_state = mixer.conv_state(pools.conv[0])
        return keywords | {"conv_state": conv_state, "state": pools.temporal.mT}

    def _track(self, layers: slice, mask: Tensor | None) -> None:
        if mask is not None:
            metadata = self.forward_metadata
            slots = metadata.mamba_cache_indices, metadata.mamba_track_indices
            sglang.copy_slots(self._conv[layers], self._temporal[layers], *slots, mask)

    def _to_device(self, values: list[Any], dtype: Any = torch.int32) -> Tensor:
        return sglang.async_h2d(values, dtype=dtype, device=self.device)


class HybridBackend(sglang.HybridLinearAttnBackend):
    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: Tensor,
        mamba_track_indices: Tensor | None,
        mamba_steps_to_track: Tensor | None,
        model: Any,
        req_pool_indices: Tensor | None = None,
        state_slots: Any = None,
    ) -> None:
        """In a chain, the index of the last token that stands is the number of drafts that do."""
        accepted = last_correct_step_indices
        slots = state_slots or self.forward_state_slots(
            len(accepted), mamba_track_indices
        )
        tracked = None if mamba_track_indices is None else mamba_steps_to_track
        self.linear_attn_backend.commit(slots, accepted, tracked)


def _live(slots: Tensor) -> Tensor:
    """SGLang gives slot 0 to all requests of a warm-up at once. To a mixer they are padding."""
    return torch.threshold(slots, 0, -1)


@sglang.eager_on_graph
def _mix_between_graphs(
    mixer: Mixer, layer_id: int, y: Tensor, *tokens: Tensor
) -> None:
    """A graph of prefills breaks here, and calls this at each replay with the same arguments."""
    sglang.recurrent_backend().mix_into(y, mixer, layer_id, tokens, None)
