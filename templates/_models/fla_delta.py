"""FLA's delta-rule layers. Its cache has three convolutions' states, which no mixer takes."""

from typing import Any

import torch
from torch import Tensor

from ..gated_delta_mixer.op import gated_delta_mixer
from ..gated_delta_rule import compat_fla as rule
from .parts import beyond_kernels, is_plain
from .rebinding import rebound


def objection(layer: Any) -> str | None:
    width = layer.conv_size if layer.use_short_conv else 4
    return beyond_kernels(width, layer.head_k_dim, layer.head_v_dim)


def methods(stock: Any) -> dict[str, Any]:
    separate = rebound(stock.forward, rule)
    is_kda = stock.__name__ == "KimiDeltaAttention"

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        *others: Any,
        **kwargs: Any,
    ) -> Any:
        if attention_mask is None and past_key_values is None and _is_fusable(self):
            y = _fused(self, hidden_states, kwargs.get("cu_seqlens"), is_kda)
            return self.o_proj(y.flatten(2)), None, None
        return separate(
            self, hidden_states, attention_mask, past_key_values, *others, **kwargs
        )

    return {"forward": separate if stock.__name__ == "DeltaNet" else forward}


def _convolutions(layer: Any) -> list[Any]:
    return [layer.q_conv1d, layer.k_conv1d, layer.v_conv1d]


def _is_fusable(layer: Any) -> bool:
    if layer.conv_bias or not (layer.use_short_conv and hasattr(layer, "g_proj")):
        return False
    return all(is_plain(it, "fla.") for it in [*_convolutions(layer), layer.o_norm])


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
