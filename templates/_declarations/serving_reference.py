"""The serving call's keywords, for the references of both mixers."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kernfit.templates._shared.cache import Cache, to_planes
from kernfit.templates._shared.journal import (
    COUNT,
    DRAFTED,
    ENTRIES,
    FIELDS,
    INPUT_PLACE,
    IS_EXACT,
    KEY_PLACE,
    KEY_RING,
    SHORT,
    input_ring,
)


def served(
    mixer: Callable[..., Any],
    tokens: tuple[Tensor, ...],
    weights: tuple[Any, ...],
    *,
    cache: Cache | None = None,
    fresh: Tensor | None = None,
    drafts: Tensor | None = None,
    accepted: Tensor | None = None,
    max_length: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """`mixer` knows only plain pools. `tokens` are its inputs that start with `[B, T]`.

    A cache comes `decoded`, and is left as if the next call's `accepted` were this one's.
    """
    if (state := keywords.get("state")) is None:
        return mixer(*tokens, *weights, **keywords)
    slots, edges, pools = (
        keywords.get("slots"),
        keywords.get("cu_seqlens"),
        (keywords["conv_state"], state),
    )
    rows = range(len(state)) if slots is None else slots.tolist()
    live = {index: row for index, row in enumerate(rows) if 0 <= row < len(state)}
    for pool in pools if fresh is not None else ():
        pool[[row for index, row in live.items() if fresh[index]]] = 0  # type: ignore[index]
    before = [it.clone() for it in pools]
    y = mixer(*tokens, *weights, **keywords)
    if drafts is not None and accepted is not None:
        spans = (
            [(0, y.shape[1])] * len(y)
            if edges is None
            else list(pairwise(edges.tolist()))
        )
        for index, row in live.items():
            (start, stop), own = spans[index], slice(row, row + 1)
            rejected = max(
                0, min(int(drafts[index]), stop - start) - int(accepted[index])
            )
            for pool, kept in zip(pools, before, strict=True):
                pool[own] = kept[own]
            line = index if edges is None else 0
            standing = (it[line, None, start : stop - rejected] for it in tokens)
            alone = {
                "conv_state": pools[0][own],
                "state": state[own],
                "slots": None,
                "cu_seqlens": None,
            }
            mixer(*standing, *weights, **keywords | alone)
    return y if out is None else out.copy_(y)


def decoded(arguments: dict[str, Any]) -> dict[str, Tensor]:
    """A cache as plain pools, without the drafts that `accepted` rejects."""
    cache, slots, accepted = (arguments[it] for it in ("cache", "slots", "accepted"))
    if cache is None:
        return {}
    rows = torch.arange(len(cache.tensors[0]), device=cache.tensors[0].device)
    if accepted is not None and slots is not None:
        chosen = rows[:, None] == slots
        accepted = (chosen * accepted).sum(1).where(chosen.any(1), SHORT)
    return dict(zip(("conv_state", "state"), cache.read(rows, accepted), strict=True))


def _max_drafts(case: Any) -> int:
    return int(case.history) - input_ring(case.W, 0)


def fill(case: Any) -> dict[str, Tensor]:
    """Journals of any length, some of them full, with drafts."""
    sequences, rows = torch.arange(case.sequences), case.pool_rows
    filled = {
        "fresh": sequences % 3 == 2,
        "accepted": (1 + sequences) % 3,
    }
    if not case.cached:
        return filled
    most = _max_drafts(case)
    cursors = torch.zeros(rows, case.HV, len(FIELDS), dtype=torch.int32)
    count = (ENTRIES - 5 * torch.arange(rows)[:, None]) % (ENTRIES + 1)
    cursors[..., COUNT], cursors[..., DRAFTED] = count, count.clamp(max=min(2, most))
    cursors[..., KEY_PLACE] = torch.randint(KEY_RING, (rows, 1))
    cursors[..., INPUT_PLACE] = torch.randint(case.history, (rows, 1))
    is_exact = (torch.arange(rows)[:, None] % 4 == 1) != (case.dtype != "bfloat16")
    cursors[..., IS_EXACT] = is_exact & (not case.compact)

    def planes(values: Tensor) -> Tensor:
        both = [it.view(torch.int16) for it in to_planes(values)]
        return torch.stack(both, 1)

    writes = planes(torch.randn(rows, case.HV, ENTRIES, case.V))
    high, low = to_planes(torch.randn(rows, case.HV, case.K, case.V))
    return filled | {
        "drafts": (3 + 2 * sequences) % (most + 1),
        "pool": high,
        "low_plane": low,
        "past_keys": planes(
            torch.randn(rows, case.H, KEY_RING, case.K) / max(1, case.K) ** 0.5
        ),
        "past_writes": writes[:, : case.write_planes],
        "past_decays": -(torch.rand(rows, case.HV, ENTRIES, case.decays) / 8).cumsum(2),
        "cursors": cursors,
    }


def arguments(case: Any) -> dict[str, Any]:
    """Those for the states and the batch."""
    cache = None
    if case.cached:
        journal = case.past_keys, case.past_writes, case.past_decays, case.cursors
        tensors = case.past.mT, case.pool.mT, case.low_plane.mT, *journal
        cache = Cache(tensors, case.W, _max_drafts(case))
    same = "cu_seqlens fresh drafts accepted batch_invariant"
    return {name: getattr(case, name) for name in same.split()} | {
        "cache": cache,
        "conv_state": None if cache else case.past,
        "state": None if cache else case.pool,
        "slots": case.homes,
        "max_length": (SHORT, case.T + SHORT + 1, max(SHORT + 1, case.T // 2), None)[
            case.prefills
        ],
        "output_final_state": case.final_state,
    }
