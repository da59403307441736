"""The truth for `rmsnorm`."""

from torch import Tensor


def reference(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, *, eps: float = 1e-6
) -> Tensor:
    h = x if residual is None else x + residual
    return weight * h * (h.square().mean(-1, keepdim=True) + eps).rsqrt()
