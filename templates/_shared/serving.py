"""The keywords that a server passes to either mixer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .cache import Cache
from .checks import flag, values_of
from .journal import DRAFTED, MANY, SHORT
from .operation import Operation
from .recurrences import pool_size

_NO_JOURNAL = (None,) * 5


def mix(
    operation: Operation,
    tokens: tuple[Any, ...],
    weights: tuple[Any, ...],
    labels: tuple[Tensor | None, ...],
    options: tuple[Any, ...],
    conv_state: Tensor | None,
    state: Tensor | None,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    cache: Cache | None,
    fresh: Tensor | None,
    drafts: Tensor | None,
    accepted: Tensor | None,
    max_length: int | None,
    batch_invariant: bool,
    out: Tensor | None,
) -> tuple[Any, Any]:
    """A mixer's result and final state. `tokens` are its inputs that start with `[B, T]`."""
    journal: Any = _NO_JOURNAL
    max_drafts = 0
    if cache is not None:
        if conv_state is not None or state is not None:
            raise ValueError(
                "cache is given with conv_state or state; expected it in their place"
            )
        if not hasattr(cache, "max_drafts"):
            raise TypeError(
                f"cache is {type(cache).__name__}; expected one from delta_cache or ssd_cache"
            )
        (conv_state, state, *journal), max_drafts = cache.tensors, cache.max_drafts
    if max_length is not None and not isinstance(max_length, int | torch.SymInt):
        raise TypeError(f"max_length is {type(max_length).__name__}; expected an int")
    prefills = (
        MANY if max_length is None else _prefills(tokens[0], cu_seqlens, max_length)
    )
    shape = None
    if drafts is not None and cu_seqlens is None and getattr(tokens[0], "ndim", 0) == 3:
        B, T, _ = tokens[0].shape
        if T > SHORT:  # only packed chunks can stop before their drafts
            shape, tokens = tokens[1].shape, tuple(
                it.flatten(0, 1)[None] for it in tokens
            )
            cu_seqlens = T * torch.arange(B + 1, device=tokens[0].device)
    if out is not None and not isinstance(out, Tensor):
        raise TypeError(f"out is {type(out).__name__}; expected a tensor")
    # Kernels write only a contiguous one, and only in calls that have no gradients.
    direct = (
        out is not None and state is not None and shape is None and out.is_contiguous()
    )
    y, final, *_ = operation(
        (
            *tokens,
            *weights,
            conv_state,
            *labels,
            cu_seqlens,
            state,
            slots,
            *journal,
            fresh,
            drafts,
            accepted,
            out if direct else None,
        ),
        (*options, prefills, batch_invariant, max_drafts),
    )
    if direct:
        return out, final
    assert y is not None
    y = y if shape is None else y.view(shape)
    if out is not None and (out.shape, out.dtype, out.device) != (
        y.shape,
        y.dtype,
        y.device,
    ):
        raise ValueError(
            f"out is {out.dtype} of shape {list(out.shape)} on {out.device}; "
            f"expected {y.dtype} of shape {list(y.shape)} on {y.device}"
        )
    return y if out is None else out.copy_(y), final


def _prefills(x: Any, cu_seqlens: Any, max_length: int) -> int:
    """The long sequences, if all others are steps. Only a few values, as each is planned and compiled apart."""
    if max_length <= SHORT:
        return 0
    if isinstance(x, Tensor) and isinstance(cu_seqlens, Tensor) and x.ndim == 3:
        beyond_steps = x.shape[1] - cu_seqlens.numel()
        for count in range(1, MANY):
            if 2 * beyond_steps < (2 * count + 1) * max_length:
                return count
    return MANY


def describe_states(
    sizes: tuple[int, ...],
    held: tuple[Tensor | None, ...],
    slots: Tensor | None,
    prefills: int,
    batch_invariant: bool,
    max_drafts: int,
) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """`conv_state`, `state` and a cache's low plane as kernels see them, and the axes that no tensor gives.

    `held` are those three and the cache's writes, and `sizes` the call's D, W, HV, K and V.
    """
    past, pool, low, writes = held
    if past is not None and pool is not None and low is not None:
        past, pool, low = (
            past.permute(0, 2, 1),
            pool.permute(0, 1, 3, 2),
            low.permute(0, 1, 3, 2),
        )
        width = (past.shape[2] - max_drafts) // 2 + 1
        if sizes and (own := (past.shape[1], width, *pool.shape[1:])) != sizes:
            raise ValueError(
                f"the cache has [D, width, HV, K, V] = {list(own)}; expected the inputs' {list(sizes)}"
            )
    return (past, pool, low), {
        "compact": writes is not None and writes.shape[1] == 1,
        "prefills": prefills,
        "batch_invariant": flag("batch_invariant", batch_invariant),
        "max_drafts": max_drafts,
        **pool_size(slots, pool, past),
    }


def _check_drafts(tensors: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    edges = values_of(tensors["cu_seqlens"]) if facts["packed"] else []
    for index, count in enumerate(values_of(tensors["drafts"])):
        length = edges[index + 1] - edges[index] if edges else facts["T"]
        if not 0 <= count <= min(length, facts["max_drafts"]):
            raise ValueError(
                f"drafts[{index}] is {count}; expected from 0 to the cache's max_drafts, "
                f"{facts['max_drafts']}, and the sequence's length, {length}"
            )


def _check_accepted(tensors: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    accepted, drafted = values_of(tensors["accepted"]), values_of(
        tensors["cursors"][:, 0, DRAFTED]
    )
    slots = values_of(tensors["homes"]) if facts["pooled"] else range(len(accepted))
    fresh = values_of(tensors["fresh"]) if facts["has_fresh"] else [0] * len(accepted)
    for index, (count, slot) in enumerate(zip(accepted, slots, strict=True)):
        if 0 <= slot < len(drafted) and drafted[slot] and not fresh[index]:
            if not 0 <= count <= drafted[slot]:
                raise ValueError(
                    f"accepted[{index}] is {count}; expected from 0 to the "
                    f"{drafted[slot]} drafts of slot {slot}'s previous call"
                )


CHECKS = {"drafts": _check_drafts, "accepted": _check_accepted}
