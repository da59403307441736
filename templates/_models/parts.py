"""The modules inside a layer whose work a kernel takes over."""

from typing import Any

from torch import Tensor

from .._shared.private_torch import has_hooks

LARGEST = {"convolution's width": 8, "key size": 256, "value size": 512}


def is_plain(module: Any, library: str = "transformers.") -> bool:
    """Whether reading its weights is as good as calling it: nothing wraps or offloads it."""
    own = module.__dict__
    placed = "_hf_hook" in own and getattr(own["_hf_hook"], "offload", True) is False
    return (
        type(module).__module__.startswith(library)
        and ("forward" not in own or placed)
        and not has_hooks(module)
    )


def taps(convolution: Any) -> tuple[Tensor, Tensor | None]:
    """A `Conv1d`'s weight as `[D, W]`, and its bias, fetched if they are offloaded."""
    hook = convolution.__dict__.get("_hf_hook")
    if hook is not None:
        hook.pre_forward(convolution)
    weight, bias = convolution.weight.squeeze(1), convolution.bias
    if hook is not None:
        hook.post_forward(convolution, ())
    return weight, bias


def beyond_kernels(
    width: int = 4, K: int = 1, V: int = 1, activation: str = "silu"
) -> str | None:
    """What no kernel can do of a layer with these settings, if anything."""
    for name, size in zip(LARGEST, (width, K, V), strict=True):
        if size > LARGEST[name]:
            return f"its {name} is {size}, above {LARGEST[name]}"
    if width < 2:
        return f"its convolution's width is {width}, below 2"
    return (
        None if activation in ("silu", "swish") else f"its activation is {activation}"
    )
