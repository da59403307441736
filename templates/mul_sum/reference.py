"""The truth for `mul_sum`."""

from typing import Any

import torch


def reference(x0: torch.Tensor, x1: torch.Tensor, dim: int = 1) -> torch.Tensor:
    return (x0 * x1).sum(dim)


def arguments(case: Any) -> dict[str, Any]:
    return {"x0": case.x0, "x1": case.x1, "dim": 3}
