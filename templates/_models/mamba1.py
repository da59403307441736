"""Mamba-1 layers, which differ in how they project the step size, `B` and `C`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..selective_scan.op import selective_scan
from .bounds import unpack
from .calls import Call
from .parts import beyond_kernels, is_plain


def objection(layer: Any) -> str | None:
    sizes = layer.conv_kernel_size, layer.ssm_state_size
    return beyond_kernels(*sizes, activation=layer.activation)


def mamba(layer: Any, call: Call) -> Tensor:
    return _mix(layer, call, ())


def normed(layer: Any, call: Call) -> Tensor:
    return _mix(layer, call, (layer.dt_layernorm, layer.b_layernorm, layer.c_layernorm))


def _mix(layer: Any, call: Call, norms: tuple[Any, ...]) -> Tensor:
    x, z = call.packed(layer.in_proj(call.x)).chunk(2, 2)
    x = call.convolve(layer.conv1d, x, "silu")
    # As for the first projection, a hook or an adapter gets the rows where they were.
    rows = unpack(call.bounds, x, call.rows) if call.late else x
    dt, B, C = _split(layer, layer.x_proj(rows))
    if norms:
        dt, B, C = (norm(it) for norm, it in zip(norms, (dt, B, C), strict=True))
    if is_plain(layer.dt_proj):  # then the kernel adds the bias, in fp32
        dt, bias = linear(dt, layer.dt_proj.weight), layer.dt_proj.bias
    else:
        dt, bias = layer.dt_proj(dt), None
    return _scanned(layer, call, [x, *map(call.packed, (dt, B, C)), z], bias)


def zamba(layer: Any, call: Call) -> Tensor:
    """Each head projects its own channels. Those of `x` and of the gate alternate."""
    both = call.packed(layer.in_proj(call.x)).unflatten(2, (-1, 2))
    x, z = (it.contiguous() for it in both.unbind(3))
    x = call.convolve(layer.conv1d, x, "silu")
    heads = x.unflatten(2, (layer.n_mamba_heads, -1))
    dt, B, C = _split(layer, _by_head(heads, layer.x_proj_weight))
    dt = _by_head(dt, layer.dt_proj_weight).flatten(2)
    return _scanned(layer, call, [x, dt, B, C, z], layer.dt_proj_bias.flatten())


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("bthi,hoi->btho", x, weight).contiguous()


def _split(layer: Any, projected: Tensor) -> Any:
    N = layer.ssm_state_size
    return projected.split_with_sizes([layer.time_step_rank, N, N], -1)


def _scanned(
    layer: Any, call: Call, tensors: list[Tensor], bias: Tensor | None
) -> Tensor:
    """A cached state has the shape of `A_log`, in which Zamba's heads are an axis."""
    A = -layer.A_log.float().exp()

    def scan(*tensors: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        x, dt, B, C, z = tensors
        for name in ("state", "initial_state"):
            if (state := keywords.get(name)) is not None and state.ndim > 3:
                keywords[name] = state.view(state.shape[0], -1, state.shape[3])
        y, final = selective_scan(
            *(x, dt, A.flatten(0, -2), B, C, layer.D.flatten()),
            z=z,
            dt_bias=bias,
            dt_softplus=True,
            **keywords,
        )
        return y, None if final is None else final.unflatten(1, A.shape[:-1])

    return call.output(layer.out_proj, call.scan(scan, tensors, lambda: A.shape))
