"""The truth for `linear_attention`, and inputs that it is promised on."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kernfit.harness.states import gathered, padding, scatter


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    mask: str = "causal",
    chunk_size: int | None = None,
    output_chunk_states: bool = False,
    precision: str = "split",
    state: Any = None,
    slots: Tensor | None = None,
) -> tuple[Any, ...]:
    if state is not None:
        pools = list(state) if normalize else [state]
        first = [gathered(it, slots) for it in pools]
        o, final, *chunks = reference(
            *(q, k, v, scale, first if normalize else first[0], True, normalize),
            cu_seqlens,
            mask=mask,
            chunk_size=chunk_size,
            output_chunk_states=output_chunk_states,
        )
        finals = list(final) if normalize else [final]
        for pool, new in zip(pools, finals, strict=True):
            scatter(pool, slots, new)
        for i in padding(pools[0], slots):
            o[i if cu_seqlens is None else (0, slice(*cu_seqlens[i : i + 2]))] = 0
            for it in (*finals, *chunks):
                it[i] = 0
        return o, final if output_final_state else None, *chunks

    (B, T, H, K), V = q.shape, v.shape[-1]
    scale = max(K, 1) ** -0.5 if scale is None else scale
    spans = [(0, T)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))

    # The normalizer is one more column of values, all ones.
    v = torch.cat([v, v.new_ones(B, T, H, 1)], -1)
    given = (
        initial_state
        if isinstance(initial_state, tuple | list)
        else (initial_state, None)
    )
    count = B if cu_seqlens is None else len(spans)
    s0 = q.new_zeros(count, H, K, V) if given[0] is None else given[0]
    z0 = q.new_zeros(count, 1, H, K) if given[1] is None else given[1]
    starts = torch.cat([s0, z0[:, 0, :, :, None]], -1)

    out, finals, before = q.new_zeros(B, T, H, V + 1), [starts[:0]], []
    step = chunk_size or 256
    for index, (start, stop) in enumerate(spans):
        carried = starts if cu_seqlens is None else starts[index : index + 1]
        for t in range(start, stop, step):
            rows = slice(t, min(t + step, stop))
            scores = torch.einsum("bthk,bshk->bhts", q[:, rows], k[:, rows])
            scores = scores.tril() if mask == "causal" else scores
            out[:, rows] = scale * (
                torch.einsum("bthk,bhkv->bthv", q[:, rows], carried)
                + torch.einsum("bhts,bshv->bthv", scores, v[:, rows])
            )
            before.append(carried[:, :, None, :, :V])
            carried = carried + torch.einsum("bshk,bshv->bhkv", k[:, rows], v[:, rows])
        finals.append(carried)

    o = out[..., :V] / (out[..., V:] + 1e-10) if normalize else out[..., :V]
    final = torch.cat(finals)
    last = (final[..., :V], final[:, None, :, :, V]) if normalize else final[..., :V]
    results = (o, last if output_final_state else None)
    if output_chunk_states:
        return *results, torch.cat([q.new_zeros(B, H, 0, K, V), *before], 2)
    return results


def fill(case: Any) -> dict[str, Tensor]:
    """Normalizing needs positive features."""
    values = {}
    if case.normalize:
        values["q"], values["k"] = torch.randn(2, case.B, case.T, case.H, case.K).abs()
        values["initial_z"] = torch.rand(case.sequences, case.H, case.K) + 0.5
        values["pool_z"] = torch.rand(case.pool_rows, case.H, case.K) + 0.5
    return values


def arguments(case: Any) -> dict[str, Any]:
    state = (case.initial, case.initial_z[:, None]) if case.has_z0 else case.initial
    same = "q k v scale normalize cu_seqlens mask chunk_size precision".split()
    return {name: getattr(case, name) for name in same} | {
        "initial_state": state,
        "state": (case.pool, case.pool_z[:, None]) if case.has_pool_z else case.pool,
        "slots": case.homes,
        "output_final_state": case.final_state,
        "output_chunk_states": case.chunk_states,
    }
