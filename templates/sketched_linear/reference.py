"""The truth for `sketched_linear`."""

from typing import Any

import torch
from torch import Tensor


def reference(
    x: Tensor,
    S1s: Tensor,
    S2s: Tensor,
    U1s: Tensor,
    U2s: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str = "split",
) -> Tensor:
    y = x.new_zeros(*x.shape[:-1], S2s.shape[-1])
    for S1, S2, U1, U2 in zip(S1s, S2s, U1s, U2s, strict=True):
        y = y + (x @ S1 @ U1 + x @ U2 @ S2) / (2 * len(S1s))
    return y if bias is None else y + bias.flatten()


def fill(case: Any) -> dict[str, Tensor]:
    """Factors that keep the products the size of the bias, so that both count."""
    S1s, U2s = (
        torch.randn(2, case.terms, case.inputs, case.rank) / max(1, case.inputs) ** 0.5
    )
    S2s, U1s = (
        torch.randn(2, case.terms, case.rank, case.outputs) / max(1, case.rank) ** 0.5
    )
    return {
        "S1s": S1s,
        "S2s": S2s,
        "U1s": U1s,
        "U2s": U2s,
        "bias": torch.randn(case.outputs) / 4,
    }
