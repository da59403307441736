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
        labels = torch.zeros(B, T, device=x.device) if seq_idx is None else seq_idx
        owners = _owners(labels[:, start:stop], n)
        inputs = inputs.where(owners >= 0, 0)
        for lag in range(W):
            taken = slice(n - lag, n - lag + stop - start)
            tap = inputs[:, taken].where(owners[:, taken] == owners[:, n:], 0)
            total = total + tap * weight[:, W - 1 - lag]
        total = (F.silu(total) if activation else total).where(owners[:, n:] >= 0, 0)
        y[:, start:stop] = total + (0 if residual is None else residual[:, start:stop])
        finals.append(inputs.where(owners == owners[:, -1:], 0)[:, stop - start :].mT)
    final = torch.cat(finals)
    if state is not None:
        scatter(state, slots, final)
        for i in padding(state, slots):
            y[i if cu_seqlens is None else (0, slice(*spans[i]))] = final[i] = 0
    return y, final if output_final_state else None


def _owners(labels: Tensor, n: int) -> Tensor:
    """For a state's `n` inputs and then the tokens, the sequence of each, or -1 for padding."""
    first = labels[:, :1] if labels.shape[1] else labels.new_zeros(len(labels), 1)
    labels = torch.cat([first.expand(-1, n), labels], 1)
    changes = labels.diff(prepend=first) != 0
    return changes.cumsum(1).where(labels >= 0, -1)[..., None]


def fill(case: Any) -> dict[str, Tensor]:
    """Runs of any length, of which some are padding. A label may come back within the window."""
    return {"labels": ((torch.rand(case.B, case.T) < 0.4).cumsum(1) + 1) % 6 % 4 - 1}


def arguments(case: Any) -> dict[str, Any]:
    same = "x weight bias activation residual cu_seqlens".split()
    return {name: getattr(case, name) for name in same} | {
        "initial_state": case.initial,
        "output_final_state": case.final_state,
        "state": case.pool,
        "slots": case.homes,
        "seq_idx": case.labels,
    }
