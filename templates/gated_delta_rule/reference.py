"""`gated_delta_rule` in PyTorch, and inputs on which its accuracy is promised."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernfit.templates.gated_attention import reference as attention


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    l2norm: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_activation: str | None = None,
    lower_bound: float | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    if l2norm:
        q, k = (it / (it.square().sum(-1, keepdim=True) + 1e-6).sqrt() for it in (q, k))
    g = torch.zeros_like(beta) if g is None else g
    if A_log is not None:
        rate = A_log.exp()[:, None] if g.ndim == 4 else A_log.exp()
        g = g if dt_bias is None else g + dt_bias
        if lower_bound is None:
            g = -rate * F.softplus(g, threshold=50)
        else:
            g = lower_bound * (rate * g).sigmoid()
    if beta_activation:
        beta = beta.sigmoid() * (1 if beta_activation == "sigmoid" else 2)
    return attention.reference(q, k, v, g, beta, **others)


def fill(case: Any) -> dict[str, Tensor]:
    filled = {"A_log": torch.linspace(-1 if case.bounded else -6, 0, case.HV)}
    if not case.has_A_log:
        filled |= attention.fill(case)
    if not case.beta_activation:
        filled["beta"] = 1.5 * torch.rand(case.B, case.T, case.HV)
    if not case.l2norm:
        filled["k"] = F.normalize(torch.randn(case.B, case.T, case.H, case.K), dim=-1)
    return filled


def lasting(case: Any, beta: float) -> dict[str, Tensor]:
    """Gates under which errors last: hardly any decay, and this β as far as it can be."""
    tokens = case.B, case.T, case.HV
    betas = torch.full(tokens, beta)
    if case.beta_activation:
        betas = (betas / (1 if case.beta_activation == "sigmoid" else 2)).logit(0.01)
    return {
        "beta": betas,
        "g": torch.full([*tokens, case.decays], -6.0 if case.has_A_log else 0.0),
        "A_log": torch.zeros(case.HV),
        "dt_bias": torch.zeros(case.HV, case.decays),
    }


def alike(case: Any, spread: float, rank: int) -> Tensor:
    """Keys that lie within `spread` of a space of `rank` dimensions."""
    tokens = case.B, case.T, case.H
    weights = torch.randn(*tokens, rank) if rank > 1 else torch.ones(*tokens, 1)
    return weights @ torch.randn(rank, case.K) + spread * torch.randn(*tokens, case.K)


def hard(spread: float, rank: int, beta: float) -> Callable[[Any], dict[str, Tensor]]:
    return lambda case: lasting(case, beta) | {
        "k": F.normalize(alike(case, spread, rank), dim=-1)
    }


HARD_KINDS = {
    "a repeated key with β near 2": (0.0, 1, 1.95),
    "nearly equal keys": (0.03, 1, 0.9),
    "reflections in 8 dimensions": (0.0, 8, 1.99),
}
HARD_SAMPLES = {name: hard(*it) for name, it in HARD_KINDS.items()}
HARD_SIZES = {"B": 1, "T": 70, "H": 1, "HV": 1, "edges": 2}


def gates(case: Any) -> dict[str, Any]:
    return {
        "A_log": case.A_log,
        "dt_bias": attention.as_called(case, case.dt_bias),
        "beta_activation": case.beta_activation,
        "lower_bound": case.lower_bound if case.bounded else None,
    }


def arguments(case: Any) -> dict[str, Any]:
    own = {"beta": case.beta, "l2norm": case.l2norm}
    return attention.arguments(case) | own | gates(case)
