"""The convolution and the gated norm inside FLA's layers."""

from typing import Any

from ..causal_conv1d import compat_fla as convolution
from ..gated_rms_norm import compat_fla as norm
from .parts import beyond_kernels
from .rebinding import rebound


def objection(layer: Any) -> str | None:
    if getattr(layer, "backend", "triton") != "triton":
        return f"its backend is {layer.backend}"
    return beyond_kernels(getattr(layer, "kernel_size", [4])[0])


def methods(stock: type) -> dict[str, Any]:
    own = {it: vars(stock)[it] for it in ("forward", "step") if it in vars(stock)}
    return {name: rebound(it, convolution, norm) for name, it in own.items()}
