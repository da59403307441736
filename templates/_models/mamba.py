"""Mamba-2 layers."""

from typing import Any

from torch import Tensor

from .._shared.cache import Cache
from ..gated_rms_norm.op import gated_rms_norm
from ..ssd.op import ssd
from ..ssd_mixer.op import ssd_cache, ssd_mixer
from .calls import Call
from .parts import beyond_kernels, is_plain, taps


def objection(layer: Any) -> str | None:
    sizes = layer.conv_kernel_size, layer.ssm_state_size, layer.head_dim
    return beyond_kernels(*sizes, layer.activation)


def mamba2(layer: Any, call: Call) -> Tensor:
    return _mix(layer, call, layer.in_proj(call.x), layer.norm)


def falcon(layer: Any, call: Call) -> Tensor:
    projected = layer.in_proj(call.x * layer.ssm_in_multiplier)
    projected = (projected * layer.mup_vector).to(projected.dtype)
    return _mix(layer, call, projected, layer.norm if layer.mamba_rms_norm else None)


def _mix(layer: Any, call: Call, projected: Tensor, norm: Any) -> Tensor:
    sizes = [layer.intermediate_size, layer.conv_dim, layer.num_heads]
    convolution = layer.conv1d
    fusable = call.fusable and norm is not None and is_plain(norm)
    fusable = fusable and is_plain(convolution, offloaded=True)
    z, xBC, dt = call.packed(projected).split_with_sizes(sizes, 2)
    arguments = layer, call, convolution, norm, z, xBC, dt
    if not fusable or (y := _fused(*arguments)) is None:
        y = _separate(*arguments)
    return call.output(layer.out_proj, y)


def _state_shape(layer: Any) -> tuple[int, int, int]:
    return layer.num_heads, layer.head_dim, layer.ssm_state_size


def _norm_form(layer: Any, norm: Any) -> tuple[int, bool]:
    """Its groups, which differ between releases too, and whether the gate comes first."""
    own, channels = norm.__dict__, layer.intermediate_size
    groups = own.get("n_groups", channels // own.get("group_size", channels))
    return groups, not own.get("norm_before_gate", False)


def _fused(
    layer: Any,
    call: Call,
    convolution: Any,
    norm: Any,
    z: Tensor,
    xBC: Tensor,
    dt: Tensor,
) -> Tensor | None:
    weights = *taps(convolution), layer.A_log, layer.D, layer.dt_bias, norm.weight
    norm_groups, gate_first = _norm_form(layer, norm)

    def mixer(xBC: Tensor, z: Tensor, dt: Tensor, **keywords: Any) -> Any:
        return ssd_mixer(
            *(xBC, z, dt, *weights),
            A_is_log=True,
            groups=layer.n_groups,
            norm_groups=norm_groups,
            gate_first=gate_first,
            eps=norm.variance_epsilon,
            dt_limit=layer.time_step_limit,
            **keywords,
        )

    def new_cache(rows: int, **keywords: Any) -> Cache:
        heads, P, N = _state_shape(layer)
        return ssd_cache(rows, layer.n_groups, heads, N, P, **keywords)

    tokens = xBC, z, dt
    return call.mix(mixer, tokens, lambda: _state_shape(layer), new_cache, v_first=True)


def _separate(
    layer: Any,
    call: Call,
    convolution: Any,
    norm: Any,
    z: Tensor,
    xBC: Tensor,
    dt: Tensor,
) -> Tensor:
    mixed = call.convolve(convolution, xBC, "silu")
    heads, P, N = shape = _state_shape(layer)
    x, B, C = mixed.split([heads * P, layer.n_groups * N, layer.n_groups * N], 2)
    x, B, C = x.unflatten(2, (-1, P)), B.unflatten(2, (-1, N)), C.unflatten(2, (-1, N))
    A = -layer.A_log.float().exp()

    def scan(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        x, dt, B, C, *gate = arguments
        return ssd(
            *(x, dt, A, B, C, layer.D),
            z=gate[0] if gate else None,
            dt_bias=layer.dt_bias,
            dt_softplus=True,
            dt_limit=layer.time_step_limit,
            **keywords,
        )

    gate = [z.unflatten(2, (-1, P))] if norm is None else []
    y = call.scan(scan, [x, dt, B, C, *gate], lambda: shape, v_first=True).flatten(2)
    if norm is None:
        return y
    if not is_plain(norm):
        return norm(y, z).to(y.dtype)
    groups, gate_first = _norm_form(layer, norm)
    return gated_rms_norm(
        *(y, z, norm.weight),
        eps=norm.variance_epsilon,
        gate_first=gate_first,
        group_size=heads * P // groups,
    )
