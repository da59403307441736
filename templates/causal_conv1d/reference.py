"""`causal_conv1d` in PyTorch."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernfit.harness.states import gathered, padding, scatter


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    (B, T, D), W = x.shape, weight.shape[1]
    spans = [(0, T)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    pasts = initial_state if state is None else gathered(state, slots)
    if pasts is None:
        pasts = x.new_zeros(B if cu_seqlens is None else len(spans), D, W)
    n = pasts.shape[2]
    y, finals = torch.zeros_like(x), [pasts[:0]]
    for index, (start, stop) in enumerate(spans):
        past = pasts if cu_seqlens is None else pasts[index : index + 1]
        inputs = torch.cat([past.mT, x[:, start:stop]], 1)
        total = torch.zeros_like(x[:, start:stop]) + (0 if bias is None else bias)
        for lag in range(W):
            tap = inputs[:, n - lag : n - lag + stop - start]
            if seq_idx is not None:
                tap = tap * (seq_idx == seq_idx.roll(lag, 1))[..., None]
            total = total + tap * weight[:, W - 1 - lag]
        total = F.silu(total) if activation else total
        total = total if seq_idx is None else total * (seq_idx >= 0)[..., None]
        y[:, start:stop] = total + (0 if residual is None else residual[:, start:stop])
        finals.append(inputs[:, stop - start :].mT)
    final = torch.cat(finals)
    if state is not None:
        scatter(state, slots, final)
        for i in padding(state, slots):
            y[i if cu_seqlens is None else (0, slice(*spans[i]))] = final[i] = 0
    return y, final if output_final_state else None


def fill(case: Any) -> dict[str, Tensor]:
    """Runs of any length, of which some are padding."""
    return {"labels": (torch.rand(case.B, case.T) < 0.2).cumsum(1) % 4 - 1}


def arguments(case: Any) -> dict[str, Any]:
    same = "x weight bias activation residual cu_seqlens".split()
    return {name: getattr(case, name) for name in same} | {
        "initial_state": case.initial,
        "output_final_state": case.final_state,
        "state": case.pool,
        "slots": case.homes,
        "seq_idx": case.labels,
    }
