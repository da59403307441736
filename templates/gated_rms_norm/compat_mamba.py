"""`gated_rms_norm` with the name and defaults of mamba-ssm 2.3."""

from torch import Tensor

from .op import gated_rms_norm

__all__ = ["rmsnorm_fn"]


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Without `z`, a plain RMS norm: the gate is then a sigmoid that is wide open."""
    return gated_rms_norm(
        x,
        x.new_full((), 100).expand(x.shape) if z is None else z,
        weight,
        bias,
        eps=eps,
        activation="sigmoid" if z is None else "silu",
        gate_first=not norm_before_gate,
        group_size=group_size,
    )
