"""`gated_delta_rule` in PyTorch, and inputs on which its accuracy is promised."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernfit.harness.states import gathered, padding, scatter

STEP = 64


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    l2norm: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_activation: str | None = None,
    precision: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    (B, T, H, K), (HV, V) = q.shape, v.shape[2:]
    if l2norm:
        q, k = (it / (it.square().sum(-1, keepdim=True) + 1e-6).sqrt() for it in (q, k))
    q = q * (max(K, 1) ** -0.5 if scale is None else scale)
    q, k = (it.repeat_interleave(HV // max(H, 1), 2) for it in (q, k))
    g = torch.zeros_like(beta) if g is None else g
    if A_log is not None:
        g = -A_log.exp() * F.softplus(
            g if dt_bias is None else g + dt_bias, threshold=50
        )
    if beta_activation:
        beta = beta.sigmoid() * (1 if beta_activation == "sigmoid" else 2)

    spans = [(0, T)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    starts = initial_state if state is None else gathered(state, slots)
    if starts is None:
        starts = v.new_zeros(B if cu_seqlens is None else len(spans), HV, K, V)
    tokens = [
        it.to(v.dtype).transpose(1, 2) for it in (q, k, v, g.clamp(min=-1e3), beta)
    ]
    o, finals = torch.zeros_like(v), [starts[:0]]
    for index, (start, stop) in enumerate(spans):
        carried = starts if cu_seqlens is None else starts[index : index + 1]
        for t in range(start, stop, STEP):
            rows = slice(t, min(t + STEP, stop))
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


def _chunk(S: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
    """What a token writes depends on what the earlier ones wrote: a triangular system."""
    q, k, v, g, beta = tokens
    between = (
        g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    )
    so_far, beta = g.cumsum(-1).exp()[..., None], beta[..., None]
    written = torch.linalg.solve_triangular(
        (beta * between * (k @ k.mT)).tril(-1),
        beta * (v - so_far * (k @ S)),
        upper=False,
        unitriangular=True,
    )
    out = so_far * (q @ S) + (between * (q @ k.mT)) @ written
    return out, so_far[..., -1:, :] * S + k.mT @ (between[..., -1, :, None] * written)


def fill(case: Any) -> dict[str, Tensor]:
    rates, shape = torch.linspace(-6, 0, case.HV), (case.B, case.T, case.HV)
    filled = {"A_log": rates}
    if not case.has_A_log:
        filled["g"] = -rates.exp() * torch.rand(shape)
    if not case.beta_activation:
        filled["beta"] = 1.5 * torch.rand(shape)
    if not case.l2norm:
        filled["k"] = F.normalize(torch.randn(case.B, case.T, case.H, case.K), dim=-1)
    return filled


def arguments(case: Any) -> dict[str, Any]:
    same = (
        "q k v g beta scale cu_seqlens l2norm A_log dt_bias beta_activation precision"
    )
    return {name: getattr(case, name) for name in same.split()} | {
        "initial_state": case.initial,
        "output_final_state": case.final_state,
        "state": case.pool,
        "slots": case.homes,
    }
