"""Where a call's sequences lie. Padded or packed rows become one row, with offsets into it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shared.private_torch import assert_on_device, size_from_data
from .._shared.pytorch.library import namespace
from .starts import further_starts, given_offsets, real_tokens

KEYWORD = "kernfit_bounds"  # the keyword that carries the bounds to the layers


class Bounds(NamedTuple):
    """Without `offsets`, the rows stay as they are.

    `packed` says that a row has several sequences, and is None where a compiler cannot know.
    With padding, `real` marks the other `tokens`. `order` lists those first, and `places` is
    its inverse. No sequence covers the padding, so kernels skip it. With a `group`,
    its ranks hold the rows' segments.
    """

    offsets: Tensor | None = None
    packed: bool | None = False
    real: Tensor | None = None
    order: Tensor | None = None
    places: Tensor | None = None
    tokens: int | None = None
    group: Any = None


PLAIN = Bounds()


def find_bounds(
    x: Tensor,
    mask: Tensor | None,
    keywords: Mapping[str, Any],
    unpackable: str | None = None,
    moves: bool = True,
) -> Bounds:
    """For `x` of `[B, T, ...]`. Waits for the GPU once at most.

    `unpackable` is why a packed batch would be refused. Padding stays where it is unless it
    `moves`.
    """
    rows, length = x.shape[:2]
    real, offsets = real_tokens(x, mask), given_offsets(x, keywords)
    if offsets is not None and real is None:
        if offsets.shape[0] > rows + 1:
            _refuse(unpackable)
            return Bounds(offsets, packed=True)
        if rows == 1:
            return Bounds(offsets) if moves else PLAIN
    starts = further_starts(x, real, keywords)
    if real is None and starts is None:
        return PLAIN

    tokens = further = None
    if can_wait(x):
        tokens, further = _counted(real, starts)
        real = None if tokens == rows * length else real
        starts = starts if further else None
        if further:
            _refuse(unpackable)
    elif starts is not None and (unpackable or not moves or _is_captured(x)):
        # A cache that goes on, like a CUDA graph, has a fixed number of sequences.
        assert_on_device(~starts.any(), unpackable or "this call cannot be packed")
        starts = None
    if starts is None and (real is None or not moves):
        return Bounds(real=real)
    labels = labels_of(x, starts)
    count = None if starts is not None and further is None else rows + (further or 0)
    bounds = labelled(labels, labels[-1] + 1, real, count)
    packed = None if count is None else starts is not None
    return bounds._replace(packed=packed, tokens=tokens)


def can_wait(x: Tensor) -> bool:
    """Whether the host may read a tensor now."""
    return not (torch.compiler.is_compiling() or _is_captured(x))


def require(x: Tensor, holds: Tensor, reason: str) -> None:
    """Raises ValueError, or where the host cannot wait, asserts on the GPU."""
    if not can_wait(x):
        assert_on_device(holds, reason)
    elif not holds:
        raise ValueError(reason)


def _is_captured(x: Tensor) -> bool:
    """Whether a CUDA graph is being captured outside `torch.compile`."""
    if torch.compiler.is_compiling():
        return False
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def pack(bounds: Bounds, x: Tensor) -> Tensor:
    """From `[B, T, ...]` to what the offsets count along."""
    if bounds.offsets is None:
        return x
    x = x.flatten(0, 1)
    return (x if bounds.order is None else x.index_select(0, bounds.order))[None]


def unpack(bounds: Bounds, y: Tensor, rows: int) -> Tensor:
    if bounds.offsets is None:
        return y
    y = y.squeeze(0)
    y = y if bounds.places is None else y.index_select(0, bounds.places)
    return y.unflatten(0, (rows, -1))


def _refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(reason)


def _counted(real: Tensor | None, starts: Tensor | None) -> tuple[int | None, int]:
    """Count on the host, with one synchronization. A decoding step has no `starts`."""
    if starts is None:
        return None if real is None else int(real.sum()), 0
    if real is None:
        return None, int(starts.sum())
    tokens, further = torch.stack([real, starts]).sum((1, 2)).tolist()
    return tokens, further


def labels_of(x: Tensor, starts: Tensor | None) -> Tensor:
    """Each token's sequence, along all rows.

    Every row starts one, even an empty one, so that it keeps its row of a cache.
    """
    rows, length = x.shape[:2]
    labels = torch.arange(rows, device=x.device)[:, None].expand(rows, length).flatten()
    return labels if starts is None else labels + starts.flatten().cumsum(0)


def labelled(
    labels: Tensor, sequences: Any, real: Tensor | None, count: int | None
) -> Bounds:
    """`count` is the number of `sequences`, if the host knows it."""
    order = places = None
    if real is not None:
        labels, order = torch.where(real.flatten(), labels, sequences).sort(stable=True)
        places = order.argsort()
    offsets = (
        _offsets_of_any(labels, sequences) if count is None else _offsets(labels, count)
    )
    return Bounds(offsets, real=real, order=order, places=places)


def _offsets(labels: Tensor, count: int) -> Tensor:
    sequences = torch.arange(count + 1, device=labels.device)
    return torch.searchsorted(labels.contiguous(), sequences, out_int32=True)


@torch.library.custom_op(
    f"{namespace(__package__)}::offsets",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _offsets_of_any(labels: Tensor, count: Tensor) -> Tensor:
    """One compiled graph serves every count of sequences."""
    return _offsets(labels, int(count))


@_offsets_of_any.register_fake
def _(labels: Tensor, count: Tensor) -> Tensor:
    return labels.new_empty(size_from_data(least=2), dtype=torch.int32)
