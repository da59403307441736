"""`ssd` in PyTorch, as a gated attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernfit.templates.gated_attention import reference as attention


def reference(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    seq_idx: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    dt = dt if dt_bias is None else dt + dt_bias
    step = (F.softplus(dt, threshold=50) if dt_softplus else dt).clamp(*dt_limit)
    g = A * step
    if seq_idx is not None:
        opens = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
        g = g.masked_fill(opens[..., None], -math.inf)
    y, final = attention.reference(C, B, x * step[..., None], g, scale=1, **others)
    if D is not None:
        y = y + _own_rows(x, **others) * (D if D.ndim == 2 else D[:, None])
    return y if z is None else y * F.silu(z), final


def _own_rows(
    x: Tensor,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """`x`, with zeros for padding and for the tokens of no sequence."""
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    live = torch.ones(count, dtype=torch.bool, device=x.device)
    if state is not None and slots is not None:
        live = (slots >= 0) & (slots < len(state))
    if cu_seqlens is None:
        return x * live[:, None, None, None]
    t = torch.arange(x.shape[1], device=x.device)[:, None]
    own = (t >= cu_seqlens[:-1]) & (t < cu_seqlens[1:]) & live
    return x * own.any(1)[:, None, None]


def fill(case: Any) -> dict[str, Tensor]:
    """Some heads forget in a few tokens, and some remember thousands."""
    return {
        "A": -torch.linspace(-6, 0, case.HV).exp(),
        "dt_bias": torch.rand(case.HV),
        "labels": (torch.rand(case.B, case.T) < 0.1).cumsum(1) % 3,
    }


def scan(case: Any) -> dict[str, Any]:
    return {name: getattr(case, name) for name in "dt A dt_bias".split()} | {
        "D": case.skip,
        "dt_limit": (case.dt_min, case.dt_max),
        "seq_idx": case.labels,
    }


def arguments(case: Any) -> dict[str, Any]:
    own = dict(x=case.v, B=case.k, C=case.q, z=case.z, dt_softplus=case.dt_softplus)
    return own | scan(case) | attention.states(case)
