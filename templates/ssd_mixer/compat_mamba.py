"""`ssd_mixer` with the name and defaults of mamba-ssm 2.3."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..causal_conv1d.op import causal_conv1d
from ..gated_rms_norm.compat_mamba import rmsnorm_fn
from ..ssd.compat_mamba import mamba_chunk_scan_combined
from .op import ssd_mixer

__all__ = ["mamba_split_conv1d_scan_combined"]


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after its first projection. Returns `y`, or that and the final states."""
    if D.ndim == 2:
        headdim = D.shape[1]
    if headdim is None:
        raise ValueError("D has one number for each head; expected headdim too")
    if outproj_bias is not None and outproj_weight is None:
        raise ValueError("outproj_bias is given; expected outproj_weight too")
    sizes = [len(D) * headdim, len(conv1d_weight), len(D)]
    plain = zxbcdt.shape[-1] - sum(sizes)
    if plain < 0 or plain % 2:
        raise ValueError(
            f"zxbcdt has {zxbcdt.shape[-1]} channels; expected {sizes} for z, xBC and dt, "
            "after any even number for a gated MLP"
        )
    mlp, z, xBC, dt = zxbcdt.split([plain, *sizes], -1)
    stateless, final = initial_states is None and not return_final_states, None
    if stateless and rmsnorm_weight is not None and activation in ("silu", "swish"):
        y = ssd_mixer(
            xBC,
            z,
            dt,
            conv1d_weight,
            conv1d_bias,
            A,
            D,
            dt_bias,
            rmsnorm_weight,
            groups=ngroups,
            gate_first=not norm_before_gate,
            eps=rmsnorm_eps,
            dt_limit=dt_limit,
            seq_idx=seq_idx,
        )
    else:
        xBC, _ = causal_conv1d(
            xBC, conv1d_weight, conv1d_bias, activation=activation, seq_idx=seq_idx
        )
        x = xBC[..., : sizes[0]].unflatten(-1, (-1, headdim))
        B, C = xBC[..., sizes[0] :].unflatten(-1, (2, ngroups, -1)).unbind(2)
        y, final = mamba_chunk_scan_combined(
            x,
            dt,
            A,
            B,
            C,
            chunk_size,
            D,
            z.view(x.shape) if rmsnorm_weight is None else None,
            dt_bias,
            initial_states,
            seq_idx,
            dt_softplus=True,
            dt_limit=dt_limit,
            return_final_states=True,
        )
        y = y.flatten(2)
        if rmsnorm_weight is not None:
            norm = rmsnorm_eps, sizes[0] // ngroups, norm_before_gate
            y = rmsnorm_fn(y, rmsnorm_weight, None, z, *norm)
    if plain:
        gate, up = mlp.float().chunk(2, -1)
        y = torch.cat([(F.silu(gate) * up).to(y.dtype), y], -1)
    y = y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)
    return (y, final) if return_final_states else y
