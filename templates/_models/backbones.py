"""The model around transformers' layers, which finds a call's bounds once for all of them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicLayer

from .attention import kept_apart, text_config, why_unpackable
from .bounds import KEYWORD, can_wait, require
from .caches import bounds_with, given_cache, was_reset
from .known import RANKS
from .passing import by_keyword
from .segments import segment_bounds

PARALLEL = (
    "the cache holds earlier tokens, and the model has a process_group; "
    "expected `accelerate` without one before decoding"
)
N_GRAMS = (
    "the batch {}, and this model's n-gram embeddings would reach across that; "
    "expected {}"
)


def methods(stock: Any) -> dict[str, Any]:
    # The bounds travel as a keyword, so a layer that is run again for its gradients has them.
    return by_keyword(stock, functools.partial(_prepared, attends(stock)))


def attends(stock: type) -> bool:
    pure = "MambaModel", "FalconMambaModel", "Mamba2Model"
    return not any(it.__name__ in pure for it in stock.__mro__)


def _prepared(
    has_attention: bool, model: Any, x: Tensor, keywords: dict[str, Any]
) -> dict[str, Any]:
    if KEYWORD in keywords:  # from a multimodal model around this one
        return keywords
    cache, mask = given_cache(keywords), keywords.get("attention_mask")
    layers = getattr(cache, "layers", [])
    parts = [it for it in layers if hasattr(it, "has_previous_state")]
    if any(was_reset(it) for it in parts) and can_wait(x):
        _empty_attention(layers)
    if (ranks := vars(model).get(RANKS)) is not None:
        if any(it.has_previous_state[0] for it in parts):
            raise ValueError(PARALLEL)
        return keywords | {
            KEYWORD: segment_bounds(x, _padding(mask), keywords, ranks.group)
        }
    padding, packing = _padding(mask), keywords
    if isinstance(mask, Tensor) and mask.ndim == 4:
        padding, packing = _read_mask(mask, x, cache, keywords)
    config = text_config(model)
    unpackable = why_unpackable(config, *x.shape[:2]) if x.shape[1] > 1 else None
    if getattr(config, "ple_layer_ids", None):
        unpackable = N_GRAMS.format("is packed", "a row for each sequence")
        _refuse_gaps(x, padding)
    bounds = bounds_with(parts, x, padding, packing, unpackable)
    changes: dict[str, Any] = {KEYWORD: bounds}
    # A mask in any other form is already what attention takes.
    if has_attention and padding is mask:
        if mask is not None and keywords.get("position_ids") is None:
            # As in `generate`. The model's own would count the padding.
            positions = (mask.bool().cumsum(1)[:, -x.shape[1] :] - 1).clamp(min=0)
            changes["position_ids"] = positions.to(x.device)
        if bounds.packed is not False:
            changes |= kept_apart(model, x, bounds, cache, keywords)
    return keywords | changes


def _padding(mask: Any) -> Tensor | None:
    if isinstance(mask, dict):
        return mask.get("linear_attention", mask.get("conv"))
    return mask if isinstance(mask, Tensor) else None


def _refuse_gaps(x: Tensor, mask: Tensor | None) -> None:
    if mask is not None:
        runs = pad(mask.bool().int(), (1, 0)).diff().clamp(min=0).sum(1)
        reason = N_GRAMS.format("has padding between tokens", "padding at its ends")
        require(x, (runs <= 1).all(), reason)


def _read_mask(
    mask: Tensor, x: Tensor, cache: Any, keywords: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """Padding does not see itself, and a sequence's first token sees none before it."""
    earlier = 0 if cache is None else cache.get_seq_length()
    seen = mask[:, 0] > -1e4 if mask.is_floating_point() else mask[:, 0].bool()
    columns = torch.arange(x.shape[1], device=mask.device) + earlier
    real = seen.index_select(2, columns).diagonal(dim1=1, dim2=2)
    if keywords.get("seq_idx") is None:
        keywords = keywords | {"seq_idx": (seen.byte().argmax(2) == columns).cumsum(1)}
    return real, keywords


def _empty_attention(layers: list[Any]) -> None:
    """In early releases `reset` only zeroes the keys, which attention would still see."""
    for it in layers:
        if isinstance(it, DynamicLayer):
            it.keys = it.values = None
            it.is_initialized = False
