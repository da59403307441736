"""`selective_scan` in PyTorch, a token at a time."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernfit.harness.states import gathered, padding, scatter


def reference(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    dt = dt if dt_bias is None else dt + dt_bias
    steps = F.softplus(dt, threshold=50) if dt_softplus else dt
    written = x if B is None else steps * x
    B, C = (x.new_ones(*x.shape[:2], 1) if it is None else it for it in (B, C))
    B, C = (it if it.ndim == 4 else it[:, :, None] for it in (B, C))
    group = torch.arange(x.shape[2], device=x.device) // (x.shape[2] // B.shape[2] or 1)
    tokens = list(zip(*(it.unbind(1) for it in (x, steps, written, B, C)), strict=True))

    spans = [(0, len(tokens))]
    if cu_seqlens is not None:
        spans = list(pairwise(cu_seqlens.tolist()))
    starts = initial_state if state is None else gathered(state, slots)
    if starts is None:
        starts = x.new_zeros(len(x) if cu_seqlens is None else len(spans), *A.shape)
    rows, finals = [x.new_zeros(len(x), x.shape[2])] * len(tokens), [starts[:0]]
    for index, (start, stop) in enumerate(spans):
        h = starts if cu_seqlens is None else starts[index : index + 1]
        for t in range(start, stop):
            own, step, write, b, c = tokens[t]
            h = (step[..., None] * A).exp() * h + write[..., None] * b[:, group]
            rows[t] = (h * c[:, group]).sum(2) + (0 if D is None else D * own)
        finals.append(h)
    y, final = torch.stack(rows, 1) if rows else x * 0, torch.cat(finals)
    y = y if z is None else y * F.silu(z)
    if state is not None:
        scatter(state, slots, final)
        for i in padding(state, slots):
            y[i if cu_seqlens is None else (0, slice(*spans[i]))] = final[i] = 0
    return y, final if output_final_state else None


def fill(case: Any) -> dict[str, Tensor]:
    """Some numbers forget in a few tokens, and some remember thousands."""
    return {
        "A": -(-7 * torch.rand(case.channels, case.N)).exp(),
        "dt": torch.rand(case.B, case.T, case.channels) * 2,
        "dt_bias": torch.rand(case.channels) - 3 * case.dt_softplus,
    }


def arguments(case: Any) -> dict[str, Any]:
    same = "x dt A z dt_bias dt_softplus cu_seqlens".split()
    states = {"initial_state": case.initial, "state": case.pool}
    return (
        {name: getattr(case, name) for name in same}
        | {name: None if it is None else it[:, 0] for name, it in states.items()}
        | {"B": case.k, "C": case.q, "D": case.skip, "slots": case.homes}
        | {"output_final_state": case.final_state}
    )
