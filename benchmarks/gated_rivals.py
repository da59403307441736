"""FLA's and mamba-ssm's gated layers, called with the arguments of kernfit's operations."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

HAS_CUDA_CONVOLUTION = importlib.util.find_spec("causal_conv1d") is not None


def delta_rule(*tokens: Tensor, l2norm: bool, **options: Any) -> Any:
    from fla.ops import gated_delta_rule, kda

    q, k, v, g, beta = tokens
    form = "fused_recurrent" if q.shape[1] == 1 else "chunk"
    ops, name = (kda, "kda") if g.ndim == 4 else (gated_delta_rule, "gated_delta_rule")
    return getattr(ops, f"{form}_{name}")(
        q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=l2norm, **options
    )


def attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
    from fla.ops import gla, simple_gla

    return (gla.chunk_gla if g.ndim == 4 else simple_gla.chunk_simple_gla)(q, k, v, g)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
    from fla.ops import simple_gla

    if g.ndim == 4:
        raise NotImplementedError("it takes only a decay for each head")
    return simple_gla.fused_chunk_simple_gla(q, k, v, g)


def scan(
    *inputs: Tensor, dt_bias: Tensor, dt_softplus: bool, state: Tensor | None = None
) -> Any:
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    x, dt, A, B, C, D = inputs
    if state is None:
        return mamba_chunk_scan_combined(
            x, dt, A, B, C, 256, D, dt_bias=dt_bias, dt_softplus=dt_softplus
        )
    dt, D, dt_bias = (
        it[..., None].expand(*it.shape, x.shape[3]) for it in (dt[:, 0], D, dt_bias)
    )
    A = A[:, None, None].expand(state.mT.shape[1:])
    return selective_state_update(
        state.mT, x[:, 0], dt, A, B[:, 0], C[:, 0], D, None, dt_bias, dt_softplus
    )[:, None]


def selective_scan(
    *inputs: Tensor, z: Tensor, dt_bias: Tensor, dt_softplus: bool
) -> Any:
    """It copies inputs that do not have time innermost."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    x, dt, A, B, C, D = inputs
    return selective_scan_fn(
        x.mT, dt.mT, A, B.mT, C.mT, D, z.mT, dt_bias, dt_softplus
    ).mT


def scan_mixer(
    *inputs: Tensor,
    groups: int,
    conv_state: Tensor | None = None,
    state: Tensor | None = None,
) -> Any:
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn

    xBC, z, dt, conv_weight, conv_bias, A, D, dt_bias, norm_weight = inputs
    mixed, width = (
        mixers_convolution(xBC, conv_weight, conv_state, conv_bias),
        z.shape[2],
    )
    x = mixed[..., :width].unflatten(2, (len(A), -1))
    B, C = mixed[..., width:].unflatten(2, (2, groups, -1)).unbind(2)
    y = scan(x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=True, state=state)
    return rmsnorm_fn(y.flatten(2), norm_weight, None, z, 1e-5, width // groups, False)


def convolution(
    x: Tensor,
    weight: Tensor,
    activation: str,
    state: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update

    if state is None:
        return causal_conv1d(x, weight, bias, activation=activation)[0]
    return causal_conv1d_update(x, state, None, weight, bias, activation)[0]


def cuda_convolution(
    x: Tensor, weight: Tensor, activation: str, bias: Tensor | None = None
) -> Any:
    from causal_conv1d import causal_conv1d_fn

    return causal_conv1d_fn(x.mT, weight, bias, activation=activation).mT


def mixers_convolution(
    x: Tensor, weight: Tensor, state: Tensor | None, bias: Tensor | None = None
) -> Any:
    """causal-conv1d's where that is installed, as in transformers. Steps are FLA's."""
    if HAS_CUDA_CONVOLUTION and state is None:
        return cuda_convolution(x, weight, "silu", bias)
    return convolution(x, weight, "silu", state, bias)


def plain_norm(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    normed = F.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6)
    return (normed * F.silu(z.float())).to(x.dtype)


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, activation: str = "silu") -> Any:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, z, weight, None, activation)


def delta_mixer(
    *inputs: Tensor,
    key_heads: int,
    activation: str = "silu",
    conv_state: Tensor | None = None,
    state: Tensor | None = None,
) -> Any:
    qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight = inputs
    mixed, values = mixers_convolution(qkv, conv_weight, conv_state), z[0, 0].numel()
    q, k = mixed[..., :-values].unflatten(2, (2, key_heads, -1)).unbind(2)
    o, _ = delta_rule(
        *(q, k, mixed[..., -values:].view_as(z), a, b),
        l2norm=True,
        A_log=A_log,
        dt_bias=dt_bias.flatten(),
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        initial_state=state,
        output_final_state=state is not None,
    )
    return gated_norm(o, z, norm_weight, activation)


GATED: dict[str, Callable[..., Any]] = {
    "gated_delta_rule": delta_rule,
    "causal_conv1d": convolution,
    "gated_rms_norm": gated_norm,
    "gated_delta_mixer": delta_mixer,
    "gated_attention": attention,
}
MAMBA: dict[str, Callable[..., Any]] = {
    "ssd": scan,
    "ssd_mixer": scan_mixer,
    "selective_scan": selective_scan,
}
