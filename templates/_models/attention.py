"""Keeps packed sequences apart in a transformers model's attention layers.

transformers does so only by positions, and only with neither a mask nor a cache.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from .bounds import Bounds

masks = sys.modules["transformers.masking_utils"]  # which the model has imported


def kept_apart(
    model: Any, x: Tensor, bounds: Bounds, cache: Any, keywords: dict[str, Any]
) -> dict[str, Any]:
    """The keywords to replace. `cache` holds no tokens yet."""
    assert bounds.offsets is not None
    rows, length = x.shape[:2]
    places = bounds.places
    places = torch.arange(rows * length, device=x.device) if places is None else places
    labels = torch.searchsorted(bounds.offsets, places, right=True).view(rows, length)
    config, makers = model.config, masks.ALL_MASK_ATTENTION_FUNCTIONS
    make = makers.get(config._attn_implementation, masks.flash_attention_mask)
    # A static cache has all its columns from the start.
    layers = getattr(cache, "layers", [])
    columns = max([length, *(getattr(it, "max_cache_len", 0) for it in layers)])
    if make is masks.flash_attention_mask:
        return _by_offsets(bounds, labels, keywords, rows > 1 and columns > length)
    allowed = masks.packed_sequence_mask_function(
        torch.nn.functional.pad(labels, (0, columns - length), value=-1)
    )
    if keywords.get("is_causal", getattr(config, "is_causal", True)) is not False:
        allowed = masks.and_masks(masks.causal_mask_function, allowed)
    mask = make(
        batch_size=rows,
        q_length=length,
        kv_length=columns,
        mask_function=allowed,
        allow_is_causal_skip=False,
        dtype=x.dtype if x.is_floating_point() else model.dtype,
        config=config,
        device=x.device,
    )
    return _with_mask(mask, bounds)


def _with_mask(mask: Any, bounds: Bounds) -> dict[str, Any]:
    recurrent = dict.fromkeys(["linear_attention", "conv"], bounds.real)
    return {"attention_mask": {"full_attention": mask} | recurrent}


def _by_offsets(
    bounds: Bounds, labels: Tensor, keywords: dict[str, Any], spaced: bool
) -> dict[str, Any]:
    """For flash attention, which heeds offsets only if it has no mask.

    A static cache's rows are `spaced` further apart than the offsets say.
    """
    offsets, real, longest = bounds.offsets, bounds.real, keywords.get("max_length_q")
    assert offsets is not None
    if real is not None or spaced:
        # This waits for the GPU, as flash attention's own handling of a mask does.
        own = labels if real is None else torch.where(real, labels, -1)
        if not ((own >= 0) & (own != own.amax(1, keepdim=True))).any():
            return {}
    if spaced:
        raise ValueError(
            "several packed rows are given with a static cache, which flash attention "
            "cannot read; expected a dynamic cache, or none"
        )
    if real is not None:
        offsets, longest = _runs(labels, real), None
    given = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets.int())
    longest = longest or labels.shape[1]
    lengths = dict.fromkeys(["max_length_q", "max_length_k"], longest)
    return _with_mask(None, bounds) | given | lengths


def _runs(labels: Tensor, real: Tensor) -> Tensor:
    """Offsets by which each run of padding is a sequence too."""
    found, lengths = labels.flatten().unique_consecutive(return_counts=True)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    sequences = found[real.flatten()[offsets[:-1]]]
    if (sequences.diff() == 0).any():
        raise ValueError(
            "a packed sequence has padding within it, which flash attention cannot skip; "
            "expected padding between sequences, or attn_implementation='sdpa'"
        )
    return offsets
