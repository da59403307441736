"""From the labels of one packed row to its sequences' offsets, with no wait for the GPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PADDING, NO_TOKEN = -1, -2


def one_row(seq_idx: object) -> Tensor:
    if not isinstance(seq_idx, Tensor) or seq_idx.ndim != 2 or len(seq_idx) != 1:
        raise ValueError("sequences is given; expected seq_idx too, of shape [1, T]")
    if seq_idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"seq_idx has dtype {seq_idx.dtype}; expected int32 or int64")
    return seq_idx[0]


def parted(labels: Tensor, sequences: int, group: Any) -> tuple[Tensor, Tensor]:
    """`cu_seqlens`, and which tokens are of a sequence past the last that it has."""
    labels = labels.clamp(min=PADDING)
    if group is None:
        numbers = _numbered(labels, sequences)
    else:
        numbers = _numbered_in_group(labels, sequences, group)
    wanted = torch.arange(sequences + 1, device=labels.device)
    offsets = torch.searchsorted(numbers, wanted, out_int32=True)
    return offsets, (numbers >= sequences) & (labels != PADDING)


def _steps(labels: Tensor) -> Tensor:
    return labels.diff(prepend=labels[:1] - 1)


def _numbered(labels: Tensor, sequences: int) -> Tensor:
    """Each token's sequence. Padding before the first has -1, and that after the last the most.

    Labels that count up to less than `sequences` are the numbers themselves, as one that they
    skip is an empty sequence. Any others are counted off.
    """
    real, steps = labels != PADDING, _steps(labels)
    so_far = real.cumsum(0)
    after = (so_far == so_far[-1:]) & ~real
    counted = ((steps != 0) & (so_far > 0)).cumsum(0) - 1
    count_up = ((steps >= 0) & (labels < sequences) | after).all()
    numbers = torch.where(count_up, labels, counted.clamp(max=sequences))
    return numbers.masked_fill(after, sequences)


def _numbered_in_group(labels: Tensor, sequences: int, group: Any) -> Tensor:
    """Ranks exchange one label for each run: of the sequences, padding at both ends, and one more."""
    places = torch.arange(sequences + 3, device=labels.device)
    runs = (_steps(labels) != 0).cumsum(0) - 1
    if len(labels):
        own = labels[torch.searchsorted(runs, places).clamp(max=len(labels) - 1)]
    else:
        own = labels.new_full(places.shape, NO_TOKEN)
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    whole = torch.cat(parts)
    # An empty segment continues the run before it.
    order = torch.arange(len(whole), device=whole.device)
    whole = whole[order.where(whole != NO_TOKEN, 0).cummax(0).values].clamp(min=PADDING)
    numbers = _numbered(whole, sequences).view(len(parts), -1)
    return numbers[dist.get_rank(group)][runs.clamp(max=len(places) - 1)]
