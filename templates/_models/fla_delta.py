"""FLA's delta-rule layers. Its cache has three convolutions' states, which no mixer takes."""

from typing import Any

import torch
from torch import Tensor

from ..gated_delta_mixer.op import gated_delta_mixer
from ..gated_delta_rule import compat_fla as rule
from .fla_calls import forward_of
from .parts import beyond_kernels, is_plain


def objection(layer: Any) -> str | None:
    width = layer.conv_size if layer.use_short_conv else 4
    return beyond_kernels(width, layer.head_k_dim, layer.head_v_dim)


def methods(stock: Any) -> dict[str, Any]:
    is_kda = stock.__name__ == "KimiDeltaAttention"

    def fused(layer: Any, x: Tensor, offsets: Tensor | None) -> Tensor | None:
        if not _is_fusable(layer):
            return None
        return layer.o_proj(_fused(layer, x, offsets, is_kda).flatten(2))

    gated = stock.__name__ != "DeltaNet"
    return {
        "forward": forward_of(stock, rule, fused if gated else None),
        # FLA would read the three convolutions' weights for its own kernel, and not call them.
        "_use_fused_qkv_conv": lambda *_, **__: False,
    }


def _convolutions(layer: Any) -> list[Any]:
    return [layer.q_conv1d, layer.k_conv1d, layer.v_conv1d]


def _is_fusable(layer: Any) -> bool:
    if layer.conv_bias or not (layer.use_short_conv and hasattr(layer, "g_proj")):
        return False
    return all(is_plain(it) for it in [*_convolutions(layer), layer.o_norm])


def _fused(layer: Any, x: Tensor, cu_seqlens: Tensor | None, is_kda: bool) -> Tensor:
    heads = layer.num_v_heads, -1
    return gated_delta_mixer(
        torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2),
        layer.g_proj(x).unflatten(2, heads),
        layer.f_proj(x).unflatten(2, heads) if is_kda else layer.a_proj(x),
        layer.b_proj(x),
        torch.cat([it.weight.squeeze(1) for it in _convolutions(layer)]),
        layer.A_log,
        layer.dt_bias.view(heads) if is_kda else layer.dt_bias,
        layer.o_norm.weight,
        key_heads=layer.num_heads,
        eps=layer.o_norm.eps,
        cu_seqlens=cu_seqlens,
        beta_activation="twice_sigmoid" if layer.allow_neg_eigval else "sigmoid",
        lower_bound=layer.lower_bound if is_kda else None,
        activation=layer.o_norm.activation,
    )
