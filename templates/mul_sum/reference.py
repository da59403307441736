"""The truth for `mul_sum`."""

from typing import Any

import torch


def reference(x0: torch.Tensor, x1: torch.Tensor, dim: int = 1) -> torch.Tensor:
    return (x0 * x1).sum(dim)


def arguments(case: Any) -> dict[str, Any]:
    """A dimension of stride 0 is passed as callers pass it, with size 1."""
    x1 = case.x1[tuple(slice(None if it else 1) for it in case.x1.stride())]
    shape = zip(case.x0.stride(), x1.shape, strict=True)
    x0 = case.x0[tuple(slice(None if step or n == 1 else 1) for step, n in shape)]
    return {"x0": x0, "x1": x1, "dim": 3}
