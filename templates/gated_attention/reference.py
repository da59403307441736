"""`gated_attention` in PyTorch, and the recurrence that its kin share."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kernfit.harness.states import gathered, padding, scatter


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    precision: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """With `beta` it is the delta rule."""
    (B, T, H, K), (HV, V) = q.shape, v.shape[2:]
    q = q * (max(K, 1) ** -0.5 if scale is None else scale)
    q, k = (it.repeat_interleave(HV // max(H, 1), 2) for it in (q, k))
    g = g if g.ndim == 4 else g.expand(B, T, HV)[..., None]
    given = [q, k, v, g.clamp(min=-1e3), *([] if beta is None else [beta[..., None]])]
    tokens = [it.to(v.dtype).transpose(1, 2) for it in given]
    step = 64 if g.shape[3] == 1 else 16

    spans = [(0, T)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    starts = initial_state if state is None else gathered(state, slots)
    if starts is None:
        starts = v.new_zeros(B if cu_seqlens is None else len(spans), HV, K, V)
    o, finals = torch.zeros_like(v), [starts[:0]]
    for index, (start, stop) in enumerate(spans):
        carried = starts if cu_seqlens is None else starts[index : index + 1]
        for t in range(start, stop, step):
            rows = slice(t, min(t + step, stop))
            out, carried = _chunk(
                carried.to(v.dtype), *(it[:, :, rows] for it in tokens)
            )
            o[:, rows] = out.transpose(1, 2)
        finals.append(carried)
    final = torch.cat(finals)
    if state is not None:
        scatter(state, slots, final)
        for i in padding(state, slots):
            o[i if cu_seqlens is None else (0, slice(*spans[i]))] = final[i] = 0
    return o, final if output_final_state else None


def _chunk(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With `beta`, what a token writes depends on the earlier ones: a triangular system."""
    each = g.mT[..., None].expand(*g.mT.shape, g.shape[2])
    between = each.tril(-1).cumsum(-2).exp().tril()  # [B, HV, decays, token, earlier]

    def paired(x: Tensor) -> Tensor:
        if g.shape[3] == 1:
            return between[:, :, 0] * (x @ k.mT)
        return (between * x.mT[..., None] * k.mT[..., None, :]).sum(2)

    so_far = g.cumsum(2).exp()
    if beta is not None:
        v = torch.linalg.solve_triangular(
            (beta * paired(k)).tril(-1),
            beta * (v - (so_far * k) @ S),
            upper=False,
            unitriangular=True,
        )
    out = (so_far * q) @ S + paired(q) @ v
    return out, so_far[:, :, -1:].mT * S + (between[..., -1, :] * k.mT) @ v


def fill(case: Any) -> dict[str, Tensor]:
    """Some heads forget in a few tokens, and some remember thousands."""
    rates = torch.linspace(-6, 0, case.HV).exp()[:, None]
    return {"g": -rates * torch.rand(case.B, case.T, case.HV, case.decays)}


def as_called(case: Any, decay: Tensor | None) -> Tensor | None:
    return decay if decay is None or case.per_channel else decay[..., 0]


def states(case: Any) -> dict[str, Any]:
    return {
        "initial_state": case.initial,
        "output_final_state": case.final_state,
        "state": case.pool,
        "slots": case.homes,
        "cu_seqlens": case.cu_seqlens,
        "precision": case.precision,
    }


def arguments(case: Any) -> dict[str, Any]:
    same = {name: getattr(case, name) for name in "q k v scale".split()}
    return same | {"g": as_called(case, case.g)} | states(case)
