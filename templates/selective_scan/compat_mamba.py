"""`selective_scan` with the names and defaults of mamba-ssm 2.3, whose tensors have time last."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._shared.recurrences import in_one_dtype
from ..causal_conv1d.op import causal_conv1d
from .op import selective_scan

__all__ = ["mamba_inner_fn", "selective_scan_fn"]


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Returns `y`, `[batch, channels, T]`, or that and the last state."""
    dtype = u.dtype
    (u, z), mixed = in_one_dtype(u, z)
    (B, C), _ = in_one_dtype(_time_second("B", B), _time_second("C", C))
    y, last = selective_scan(
        u.mT,
        delta.mT,
        A,
        *_with_groups(B, C),
        D,
        z=None if z is None else z.mT,
        dt_bias=delta_bias,
        dt_softplus=delta_softplus,
        output_final_state=return_last_state,
    )
    y = (y.to(dtype) if mixed else y).mT
    return (y, last) if return_last_state else y


def _time_second(name: str, projection: Tensor) -> Tensor:
    if projection.ndim not in (3, 4):
        raise ValueError(
            f"{name} has shape {list(projection.shape)}; expected one for each token, "
            "[batch, N, T] or [batch, groups, N, T]"
        )
    return projection.movedim(-1, 1)


def _with_groups(B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    return B if B.ndim == 4 else B[:, :, None], C if C.ndim == 4 else C[:, :, None]


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """A Mamba-1 layer after its first projection. `checkpoint_lvl` changes nothing."""

    def finished(it: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        it = it if bias is None else it + bias.to(it.dtype)
        if weight is None:
            return it
        normed = F.rms_norm(it.float(), it.shape[2:], weight.float(), b_c_dt_rms_eps)
        return normed.to(it.dtype)

    x, z = xz.mT.chunk(2, 2)
    x, _ = causal_conv1d(x, conv1d_weight.flatten(1), conv1d_bias, activation="silu")
    projected, rank, N = (
        F.linear(x, x_proj_weight),
        delta_proj_weight.shape[1],
        A.shape[1],
    )
    delta = F.linear(projected[..., :rank], delta_proj_weight)
    if B is None:
        B = finished(projected[..., rank : rank + N], B_proj_bias, b_rms_weight).mT
    if C is None:
        C = finished(projected[..., -N:], C_proj_bias, c_rms_weight).mT
    delta = finished(delta, None, dt_rms_weight)
    y = selective_scan_fn(x.mT, delta.mT, A, B, C, D, z.mT, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)
