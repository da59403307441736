"""`gated_rms_norm` with the name and defaults of fla-core 0.6."""

import torch
from torch import Tensor

from .op import gated_rms_norm

__all__ = ["rms_norm_gated"]


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm of `x + residual`, times the gate. With `prenorm`, also that sum."""
    total = x if residual is None else x.float() + residual
    gate = g if g.shape == x.shape else g.reshape(x.shape)
    y = gated_rms_norm(total, gate, weight, bias, eps=eps, activation=activation)
    y = y if residual is None else y.to(x.dtype)
    if not prenorm:
        return y
    kept = torch.float32 if residual_in_fp32 else x.dtype
    return y, total.to(kept if residual is None else residual.dtype)
