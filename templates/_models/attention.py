"""Keeps packed sequences apart in a transformers model's attention layers.

transformers does so only by positions, and only with neither a mask nor a cache.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils as masks

from .bounds import Bounds

_BY_A_MASK = {"full_attention", "sliding_attention", "linear_attention"}
_INDEXED = "indexed_attention"  # which pools its keys in groups, and picks among those


def text_config(model: Any) -> Any:
    return getattr(model.config, "text_config", model.config)


def _kinds(config: Any) -> Any:
    return getattr(config, "layer_types", None) or ()


def why_unpackable(config: Any, rows: int, length: int) -> str | None:
    """Why this model's attention could not keep packed sequences apart, if it could not."""
    if config.model_type == "minimax" and config.sliding_window is not None:
        return "the batch is packed; MiniMax's sliding_window needs a row for each sequence"
    if (floor := getattr(config, "log_scaling_n_floor", None)) and length > floor:
        return (
            f"the batch is packed in rows of over {floor} tokens, past which this model's "
            "attention is scaled by the column; expected at most log_scaling_n_floor"
        )
    for kind in _kinds(config):
        if kind == _INDEXED and hasattr(masks, "create_compression_mask"):
            if rows > 1:
                return (
                    f"several rows are packed; this model's {kind} takes one such row"
                )
        elif kind.endswith("_attention") and kind not in _BY_A_MASK:
            return f"the batch is packed; this model's {kind} needs a row for each sequence"
    return None


def kept_apart(
    model: Any, x: Tensor, bounds: Bounds, cache: Any, keywords: dict[str, Any]
) -> dict[str, Any]:
    """The keywords to replace. `cache` holds no tokens yet."""
    assert bounds.offsets is not None
    rows, length = x.shape[:2]
    places = bounds.places
    places = torch.arange(rows * length, device=x.device) if places is None else places
    labels = torch.searchsorted(bounds.offsets, places, right=True).view(rows, length)
    config, makers = text_config(model), masks.ALL_MASK_ATTENTION_FUNCTIONS
    if _INDEXED in _kinds(config):
        offsets = bounds.offsets if bounds.real is None else _runs(labels, bounds.real)
        groups = masks.create_compression_mask(config, x, None, cu_seq_lens_q=offsets)
        return _with_masks(bounds, **{_INDEXED: groups})
    make = makers.get(config._attn_implementation, masks.flash_attention_mask)
    # A static cache has all its columns from the start.
    layers = getattr(cache, "layers", [])
    columns = max([length, *(getattr(it, "max_cache_len", 0) for it in layers)])
    if make is masks.flash_attention_mask:
        return _by_offsets(bounds, labels, keywords, rows > 1 and columns > length)
    allowed = masks.packed_sequence_mask_function(
        pad(labels, (0, columns - length), value=-1)
    )
    if keywords.get("is_causal", getattr(config, "is_causal", True)) is not False:
        allowed = masks.and_masks(masks.causal_mask_function, allowed)
    make = functools.partial(
        make,
        batch_size=rows,
        q_length=length,
        allow_is_causal_skip=False,
        dtype=x.dtype if x.is_floating_point() else model.dtype,
        config=config,
        device=x.device,
    )
    made = {"full_attention": make(kv_length=columns, mask_function=allowed)}
    if sliding := [i for i, kind in enumerate(_kinds(config)) if "sliding" in kind]:
        # The window counts real tokens, as it would in the sequence alone.
        counts = pad(places.view(rows, length), (0, columns - length))

        def is_near(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Any:
            return (counts[b, query] - counts[b, key]).abs() < config.sliding_window

        made["sliding_attention"] = make(
            kv_length=cache.get_mask_sizes(length, sliding[0])[0] if layers else length,
            mask_function=masks.and_masks(allowed, is_near),
        )
    return _with_masks(bounds, **made)


def _with_masks(bounds: Bounds, **made: Any) -> dict[str, Any]:
    recurrent = dict.fromkeys(["linear_attention", "conv"], bounds.real)
    return {"attention_mask": dict.fromkeys(_BY_A_MASK) | recurrent | made}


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
    return _with_masks(bounds) | given | lengths


def _runs(labels: Tensor, real: Tensor) -> Tensor:
    """Offsets by which each run of padding is a sequence too."""
    found, lengths = labels.flatten().unique_consecutive(return_counts=True)
    offsets = pad(lengths.cumsum(0), (1, 0))
    sequences = found[real.flatten()[offsets[:-1]]]
    if (sequences.diff() == 0).any():
        raise ValueError(
            "a packed sequence has padding within it, which flash attention and indexed "
            "attention cannot skip; expected padding between sequences"
        )
    return offsets
