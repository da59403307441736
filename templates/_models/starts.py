"""What a call's mask, positions, labels or offsets say of each token, as `[B, T]` booleans."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# The keywords that can pack sequences, in order of precedence.
PACKING = ("cu_seq_lens_q", "cu_seqlens", "seq_idx", "position_ids")


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The tokens of `x` that are not padding. The mask may begin with a cache's tokens."""
    return None if mask is None else _of_tokens("attention_mask", mask, x).bool()


def given_offsets(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    offsets = keywords.get("cu_seq_lens_q")
    offsets = keywords.get("cu_seqlens") if offsets is None else offsets
    return None if offsets is None else offsets.to(x.device)


def further_starts(
    x: Tensor, real: Tensor | None, keywords: Mapping[str, Any]
) -> Tensor | None:
    """The tokens that start a row's second sequence, or a later one."""
    if x.shape[1] < 2:
        return None
    if (offsets := given_offsets(x, keywords)) is not None:
        return _changes(_labels(x, real, offsets), real)
    if (labels := keywords.get("seq_idx")) is not None:
        return _changes(_of_tokens("seq_idx", labels, x), real)
    positions = keywords.get("position_ids")
    if positions is not None and positions.ndim == 3:
        # Qwen3.5's are those of time, height and width, after the text's if there are four.
        positions = positions[0] if len(positions) == 4 else None
    if positions is None:
        return None
    return _restarts(_of_tokens("position_ids", torch.atleast_2d(positions), x), real)


def _of_tokens(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    rows, length = x.shape[:2]
    fits = tensor.ndim == 2 and tensor.shape[1] >= length
    if not (fits and (tensor.shape[0] == 1 or tensor.shape[0] == rows)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected [{rows}, {length}]"
        )
    return tensor[:, tensor.shape[1] - length :].to(x.device).expand(rows, length)


def _labels(x: Tensor, real: Tensor | None, offsets: Tensor) -> Tensor:
    """Offsets count the padding unless they end at the number of real tokens."""
    places = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    if real is not None:
        counts = real.flatten().cumsum(0)
        places = torch.where(offsets[-1] == counts[-1], counts - 1, places)
    return torch.searchsorted(offsets, places, right=True).view(x.shape[:2])


def _previous(real: Tensor) -> Tensor:
    """The column of the last real token before each, or -1."""
    columns = torch.arange(real.shape[1], device=real.device)
    return pad(torch.where(real, columns, -1).cummax(1).values, (1, -1), value=-1)


def _changes(labels: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return pad(labels.diff() != 0, (1, 0))
    previous = _previous(real)
    return real & (previous >= 0) & (labels != labels.gather(1, previous.clamp(min=0)))


def _restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """Wherever a position does not follow the one before, as transformers' attention has it.

    Positions may or may not count padding. So after some, only a row's least one restarts.
    """
    jumps = pad(positions.diff() != 1, (1, 0))
    if real is None:
        return jumps
    least = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
    after_padding = (_previous(real) >= 0) & (positions == least)
    return real & torch.where(pad(real, (1, -1)), jumps, after_padding)
