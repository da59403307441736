"""FLA's layers of gated linear attention and retention."""

from typing import Any

from ..gated_attention import compat_fla
from .fla_calls import forward_of
from .parts import beyond_kernels


def objection(layer: Any) -> str | None:
    if layer.mode not in ("chunk", "fused_recurrent"):
        return f"its mode is {layer.mode}"
    return beyond_kernels(K=layer.head_k_dim, V=layer.head_v_dim)


def methods(stock: Any) -> dict[str, Any]:
    return {"forward": forward_of(stock, compat_fla)}
