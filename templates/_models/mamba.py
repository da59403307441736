"""The Mamba-2 layers of Mamba2, Nemotron-H, Granite 4 and Falcon-H1."""

import functools
import math
from typing import Any

from torch import Tensor

from ..causal_conv1d.op import causal_conv1d
from ..gated_rms_norm.op import gated_rms_norm
from ..ssd.op import ssd
from ..ssd_mixer.op import ssd_mixer
from .calls import Call
from .parts import beyond_kernels, is_plain, taps


def objection(layer: Any) -> str | None:
    sizes = layer.conv_kernel_size, layer.ssm_state_size, layer.head_dim
    return beyond_kernels(*sizes, layer.activation)


def methods(stock: type) -> dict[str, Any]:
    is_falcon = stock.__name__ == "FalconH1Mixer"

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        call = Call(self, hidden_states, cache, attention_mask, kwargs)
        if is_falcon:
            projected = self.in_proj(call.x * self.ssm_in_multiplier)
            projected = (projected * self.mup_vector).to(projected.dtype)
        else:
            projected = self.in_proj(call.x)
        sizes = [self.intermediate_size, self.conv_dim, self.num_heads]
        norm = None if is_falcon and not self.mamba_rms_norm else self.norm
        # Padding is masked again after the convolution, whose bias has filled it.
        fusable = call.fusable and call.mask is None and norm is not None
        mix = _fused if fusable and is_plain(norm) else _separate
        y = mix(self, call, norm, *projected.split_with_sizes(sizes, 2))
        return self.out_proj(call.in_rows(y))

    return {"forward": forward}


def _limits(layer: Any, stepping: bool) -> Any:
    """transformers does not limit the step size in decoding."""
    return (0.0, math.inf) if stepping else tuple(layer.time_step_limit)


def _state_shape(layer: Any) -> tuple[int, int, int]:
    return layer.num_heads, layer.head_dim, layer.ssm_state_size


def _norm_form(layer: Any, norm: Any) -> tuple[int, bool]:
    """Its groups, which differ between releases too, and whether the gate comes first."""
    own, channels = norm.__dict__, layer.intermediate_size
    groups = own.get("n_groups", channels // own.get("group_size", channels))
    return groups, not own.get("norm_before_gate", False)


def _fused(
    layer: Any, call: Call, norm: Any, z: Tensor, xBC: Tensor, dt: Tensor
) -> Tensor:
    weight, bias = taps(layer.conv1d)
    norm_groups, gate_first = _norm_form(layer, norm)
    return ssd_mixer(
        *(xBC, z, dt, weight, bias, layer.A_log, layer.D, layer.dt_bias, norm.weight),
        A_is_log=True,
        groups=layer.n_groups,
        norm_groups=norm_groups,
        gate_first=gate_first,
        eps=norm.variance_epsilon,
        dt_limit=_limits(layer, call.stepping()),
        **call.states(xBC, weight.shape[1], _state_shape(layer), v_first=True),
    )


def _separate(
    layer: Any, call: Call, norm: Any, z: Tensor, xBC: Tensor, dt: Tensor
) -> Tensor:
    weight, bias = taps(layer.conv1d)
    convolution = functools.partial(
        causal_conv1d, weight=weight, bias=bias, activation="silu"
    )
    mixed = call.masked(call.convolve(convolution, xBC, weight.shape[1]))
    heads, P, N = shape = _state_shape(layer)
    x, B, C = mixed.split([heads * P, layer.n_groups * N, layer.n_groups * N], 2)
    x, B, C = x.unflatten(2, (-1, P)), B.unflatten(2, (-1, N)), C.unflatten(2, (-1, N))
    A = -layer.A_log.float().exp()

    def scan(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        x, dt, B, C, *gate, stepping = arguments
        return ssd(
            *(x, dt, A, B, C, layer.D),
            z=gate[0] if gate else None,
            dt_bias=layer.dt_bias,
            dt_softplus=True,
            dt_limit=_limits(layer, stepping),
            **keywords,
        )

    gate = [z.unflatten(2, (-1, P))] if norm is None else []
    y = call.scan(scan, [x, dt, B, C, *gate], shape, v_first=True).flatten(2)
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
