"""The bounds of a rank's segment of each row, for context parallel.

Every rank lists all the batch's sequences, with no tokens for those outside its segment.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .bounds import Bounds, labelled, labels_of
from .starts import further_starts, given_offsets, real_tokens

_OF_TOKENS = ("attention_mask", "seq_idx", "position_ids")


def segment_bounds(
    x: Tensor, mask: Any, keywords: Mapping[str, Any], group: Any
) -> Bounds:
    """Masks, labels and positions are cut as the tokens are. Offsets are the whole batch's."""
    own = {**keywords, "attention_mask": mask}
    own = {it: own[it].cpu() for it in _OF_TOKENS if own.get(it) is not None}
    everyones: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, (x.shape[1], own), group)
    lengths = [length for length, _ in everyones]
    given = {**keywords, **_joined(everyones)}
    whole = torch.empty(len(x), sum(lengths), 0)
    real = real_tokens(whole, given.get("attention_mask") if mask is not None else None)
    _check_offsets(given_offsets(whole, given), whole, real)
    starts = further_starts(whole, real, given)
    packed = starts is not None and bool(starts.any())
    if not packed and (real is None or real.all()):
        return Bounds(group=group)
    labels = labels_of(whole, starts)
    count, first = int(labels[-1]) + 1, sum(lengths[: dist.get_rank(group)])

    def segment(it: Tensor) -> Tensor:
        return it.view(len(x), -1).narrow(1, first, x.shape[1]).to(x.device)

    real = None if real is None else segment(real.contiguous())
    bounds = labelled(segment(labels).flatten(), count, real, count)
    return bounds._replace(packed=packed, group=group)


def _joined(everyones: list[tuple[int, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """All ranks check all parts, so that all raise or none does."""
    names = sorted({name for _, own in everyones for name in own})
    for rank, (length, own) in enumerate(everyones):
        for name in names:
            shape = list(own[name].shape) if name in own else None
            if not shape or shape[-1] != length or len(shape) > 3:
                raise ValueError(
                    f"{name} has shape {shape} on rank {rank}; "
                    f"expected a column for each of that rank's {length} tokens"
                )
    return {it: torch.cat([own[it] for _, own in everyones], -1) for it in names}


def _check_offsets(offsets: Tensor | None, whole: Tensor, real: Tensor | None) -> None:
    tokens = whole.shape[0] * whole.shape[1]
    ends = {tokens, tokens if real is None else int(real.sum())}
    if offsets is not None and int(offsets[-1]) not in ends:
        raise ValueError(
            f"the offsets end at {int(offsets[-1])}; "
            f"expected those of all ranks' {tokens} tokens"
        )
