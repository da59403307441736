"""FLA's layers of gated linear attention and retention."""

from typing import Any

from ..gated_attention import compat_fla
from .parts import beyond_kernels
from .rebinding import rebound


def objection(layer: Any) -> str | None:
    if layer.mode not in ("chunk", "fused_recurrent"):
        return f"its mode is {layer.mode}"
    return beyond_kernels(K=layer.head_k_dim, V=layer.head_v_dim)


def methods(stock: Any) -> dict[str, Any]:
    return {"forward": rebound(stock.forward, compat_fla)}
