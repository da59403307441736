"""Layers of the gated delta rule and of KDA, which differ only in their projections."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._shared.cache import Cache
from ..gated_delta_mixer.op import delta_cache, gated_delta_mixer
from ..gated_delta_rule.op import gated_delta_rule
from ..gated_rms_norm.op import gated_rms_norm
from .calls import Call, Mix
from .parts import beyond_kernels, is_plain, taps


class Projected(NamedTuple):
    """The mixer's arguments. Without `A_log`, `a` is the decay's logarithm already."""

    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    key_heads: int
    norm: Any
    out: Any
    doubled: bool = False
    lower_bound: float | None = None


def _mix_of(project: Callable[[Any, Tensor], Projected]) -> Mix:
    def mix(layer: Any, call: Call) -> Tensor:
        it, convolution = project(layer, call.x), layer.conv1d
        if call.late:
            qkv, z, a, b = (call.packed(each) for each in it[:4])
            it = Projected(qkv, z, a, b, *it[4:])
        fusable = call.fusable and it.A_log is not None and is_plain(it.norm)
        fusable = fusable and is_plain(convolution, offloaded=True)
        if not fusable or (y := _fused(call, it, convolution)) is None:
            y = _separate(call, it, convolution)
        return call.output(it.out, y.flatten(2))

    return mix


@_mix_of
def qwen3_5(layer: Any, x: Tensor) -> Projected:
    qkv = layer.in_proj_qkv(x)
    z = layer.in_proj_z(x).unflatten(2, (-1, layer.head_v_dim))
    b, a = layer.in_proj_b(x), layer.in_proj_a(x)
    rest = layer.A_log, layer.dt_bias, layer.num_k_heads, layer.norm, layer.out_proj
    return Projected(qkv, z, a, b, *rest)


@_mix_of
def qwen3_next(layer: Any, x: Tensor) -> Projected:
    """Its projections lie head by head, so they are copied into the mixer's order."""
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    )
    qkv = torch.cat([it.flatten(2) for it in (q, k, v)], 2)
    rest = layer.A_log, layer.dt_bias, layer.num_k_heads, layer.norm, layer.out_proj
    return Projected(qkv, z.contiguous(), a.contiguous(), b.contiguous(), *rest)


def _joined(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)


@_mix_of
def olmo(layer: Any, x: Tensor) -> Projected:
    qkv, b, a = _joined(layer, x), layer.b_proj(x), layer.a_proj(x)
    z = layer.g_proj(x).unflatten(2, (-1, layer.head_v_dim))
    rest = layer.A_log, layer.dt_bias, layer.num_k_heads, layer.o_norm, layer.o_proj
    return Projected(qkv, z, a, b, *rest, layer.allow_neg_eigval)


@_mix_of
def kimi(layer: Any, x: Tensor) -> Projected:
    gate = layer.forget_gate
    a = gate.f_b_proj(gate.f_a_proj(x)) if is_plain(gate) else None
    z = layer.g_b_proj(layer.g_a_proj(x))
    return _kda(layer, x, z, a, getattr(gate, "safe_gate_lower_bound", None))


@_mix_of
def bailing(layer: Any, x: Tensor) -> Projected:
    gate = layer.forget_gate
    a = gate.f_proj(x) if is_plain(gate) else None
    bound = gate.lower_bound if getattr(gate, "safe_gate", False) else None
    return _kda(layer, x, layer.g_proj(x), a, bound)


def _kda(
    layer: Any, x: Tensor, z: Tensor, a: Tensor | None, lower_bound: float | None
) -> Projected:
    """Without `a`, the forget gate is called as a module."""
    gate, heads = layer.forget_gate, (-1, layer.head_dim)
    A_log = dt_bias = None
    if a is not None:
        A_log, dt_bias = gate.A_log.view(-1), gate.dt_bias.view(heads)
    a = gate(x) if a is None else a.unflatten(2, heads)
    tokens = _joined(layer, x), z.unflatten(2, heads), a, layer.b_proj(x)
    rest = layer.num_heads, layer.o_norm, layer.o_proj
    return Projected(*tokens, A_log, dt_bias, *rest, lower_bound=lower_bound)


def objection(layer: Any) -> str | None:
    K, V = (getattr(layer, f"head_{it}_dim", None) or layer.head_dim for it in "kv")
    if getattr(layer.conv1d, "bias", None) is not None:
        return "its convolution has a bias"
    gate = getattr(getattr(layer, "norm", None), "activation", "silu")
    if gate not in ("silu", "swish", "sigmoid"):
        return f"its gate's activation is {gate}"
    return beyond_kernels(layer.conv_kernel_size, K, V, layer.activation)


def _state_shape(it: Projected) -> tuple[int, int, int]:
    heads, V = it.z.shape[2:]
    return heads, (it.qkv.shape[2] - heads * V) // (2 * it.key_heads), V


def _fused(call: Call, it: Projected, convolution: Any) -> Tensor | None:
    assert it.A_log is not None and it.dt_bias is not None
    weights = taps(convolution)[0], it.A_log, it.dt_bias, it.norm.weight

    def mixer(qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, **keywords: Any) -> Any:
        return gated_delta_mixer(
            *(qkv, z, a, b, *weights),
            key_heads=it.key_heads,
            eps=it.norm.variance_epsilon,
            activation=it.norm.activation,
            beta_activation="twice_sigmoid" if it.doubled else "sigmoid",
            lower_bound=it.lower_bound,
            **keywords,
        )

    def new_cache(rows: int, **keywords: Any) -> Cache:
        sizes = rows, it.key_heads, *_state_shape(it)
        return delta_cache(*sizes, per_channel=it.a.ndim == 4, **keywords)

    return call.mix(mixer, it[:4], lambda: _state_shape(it), new_cache)


def _separate(call: Call, it: Projected, convolution: Any) -> Tensor:
    heads, K, V = _state_shape(it)
    mixed = call.convolve(convolution, it.qkv, "silu")
    q, k, v = mixed.split([it.key_heads * K, it.key_heads * K, heads * V], 2)
    q, k, v = q.unflatten(2, (-1, K)), k.unflatten(2, (-1, K)), v.unflatten(2, (-1, V))
    g, beta = it.a, it.b.sigmoid()
    if it.A_log is not None and it.dt_bias is not None:
        rate = it.A_log.float().exp()
        rate, g = rate[:, None] if g.ndim == 4 else rate, g.float() + it.dt_bias
        bound = it.lower_bound
        g = -rate * softplus(g) if bound is None else bound * (rate * g).sigmoid()
    rule = functools.partial(gated_delta_rule, l2norm=True)
    o = call.scan(
        rule, [q, k, v, g, beta * 2 if it.doubled else beta], lambda: (heads, K, V)
    )
    norm = it.norm
    if not is_plain(norm):
        return norm(o.view(-1, V), it.z.view(-1, V)).view(o.shape)
    return gated_rms_norm(
        o, it.z, norm.weight, eps=norm.variance_epsilon, activation=norm.activation
    )
