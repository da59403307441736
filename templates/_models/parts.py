"""The modules inside a layer whose work a kernel takes over."""

from typing import Any

import torch
from torch import Tensor

from .._shared.private_torch import has_hooks, hooks_of
from .bounds import Bounds

LARGEST = {"convolution's width": 8, "key size": 256, "value size": 512}
LIBRARIES = ("transformers.", "torch.nn.modules.", "fla.")


def is_plain(module: Any, offloaded: bool = False) -> bool:
    """Whether reading its weights is as good as calling it: nothing wraps or offloads it.

    It may be `offloaded` where `weights_of` fetches them.

    DeepSpeed's hooks only gather weights, and ZeRO-3 also gathers one that is read outside
    its module's call, for the module that reads it and for that one's backward pass.
    """
    own = module.__dict__
    if "forward" in own:
        offloads = getattr(own.get("_hf_hook"), "offload", None)
        if offloads is None or offloads and not offloaded:
            return False
    if has_hooks(module) and not all(map(_gathers, hooks_of(module))):
        return False
    return type(module).__module__.startswith(LIBRARIES)


def _gathers(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")


def weights_of(module: Any, *names: str) -> list[Any]:
    """Fetched, if they are offloaded."""
    hook = module.__dict__.get("_hf_hook")
    if hook is not None:
        hook.pre_forward(module)
    found = [getattr(module, it) for it in names]
    if hook is not None:
        hook.post_forward(module, ())
    return found


def taps(convolution: Any) -> tuple[Tensor, Tensor | None]:
    """A `Conv1d`'s weight as `[D, W]`, and its bias."""
    weight, bias = weights_of(convolution, "weight", "bias")
    return weight.squeeze(1), bias


def convolved_by(
    module: Any, x: Tensor, before: Tensor | None, bounds: Bounds, reach: int
) -> Tensor:
    """By a call of a `Conv1d` that looks `reach` tokens back, and is padded by as many.

    `before` is `[sequences, D, n]`. Packed sequences are laid out with a gap before each,
    which holds its earlier inputs, or zeros.
    """
    dtype, offsets = next(module.parameters()).dtype, bounds.offsets
    earlier = None if before is None else before.mT[:, -reach:].to(x.dtype)
    if offsets is None:
        line = x if earlier is None else torch.cat([earlier, x], 1)
        y = module(line.mT.to(dtype))[..., line.shape[1] - x.shape[1] : line.shape[1]]
        return y.mT.to(x.dtype).contiguous()
    _, length, channels = x.shape
    columns = torch.arange(length, device=x.device)
    columns = columns + reach * torch.searchsorted(offsets, columns, right=True)
    gaps = length + 1 if bounds.packed is None else len(offsets)
    line = x.new_zeros(length + reach * gaps, channels).index_copy(0, columns, x[0])
    if earlier is not None:
        within = torch.arange(len(earlier) * reach, device=x.device).view(-1, reach)
        at = (offsets[:-1, None] + within).flatten()
        line = line.index_copy(0, at, earlier.flatten(0, 1))
    return module(line.mT[None].to(dtype)).mT.index_select(1, columns).to(x.dtype)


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
