"""What the entry points of the gated layers, and their drop-in names, do alike."""

from collections.abc import Callable, Sequence
from itertools import permutations
from math import prod
from typing import Any

import torch
from torch import Tensor

from .checks import number
from .private_torch import any_autocast

FLOATS = torch.float32, torch.float16, torch.bfloat16


def pool_size(slots: Tensor | None, *pools: Tensor | None) -> dict[str, Any]:
    """The axis that `slots` count along, from the first pool that is given."""
    given = [it for it in pools if it is not None and it.ndim]
    return {"pool_size": given[0].shape[0]} if given and slots is not None else {}


def scaled(scale: float | None, K: int) -> float:
    return max(K, 1) ** -0.5 if scale is None else number("scale", scale)


def with_channels(
    name: str, tensor: Tensor | None, dims: str, per_channel: bool
) -> Tensor | None:
    """Kernels see a decay for each head as one for a single channel."""
    if tensor is None:
        return None
    if tensor.ndim != len(dims.split(",")) + per_channel:
        expected = f"[{dims}, K]" if per_channel else f"[{dims}]"
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
    return tensor if per_channel else tensor.detach()[..., None]


def bound(lower_bound: float | None) -> dict[str, Any]:
    least = 0.0 if lower_bound is None else number("lower_bound", lower_bound)
    if not -float("inf") < least <= 0:
        raise ValueError(f"lower_bound is {least}; expected a finite number up to 0")
    return {"bounded": lower_bound is not None, "lower_bound": least}


def limits(dt_limit: Any) -> tuple[float, float]:
    if not isinstance(dt_limit, tuple | list) or len(dt_limit) != 2:
        raise TypeError(f"dt_limit is {dt_limit!r}; expected (least, most)")
    return dt_limit[0], dt_limit[1]


def step_sizes(least: float, most: float) -> dict[str, Any]:
    least, most = number("dt_limit[0]", least), number("dt_limit[1]", most)
    if not least <= most:
        raise ValueError(f"dt_limit is {(least, most)}; expected the smaller first")
    return {"dt_min": least, "dt_max": most, "scale": 1.0}


def for_each_channel(D: Tensor | None, width: int) -> Tensor | None:
    """Kernels see one number for each head as repeated along its channels."""
    return D if D is None or D.ndim != 1 else D.detach()[:, None].expand(-1, width)


def adding_channels(place: int) -> Callable[..., Any]:
    """An `around_backward` for such a `D`, the input `skip` at this place."""

    def around(run: Any, tensors: Any, options: Any, upstream: Any) -> Any:
        D, dy = tensors[place], upstream[0]
        if D is None or D.ndim != 1:
            return run(tensors, options, upstream)
        heads = D.shape[0]
        width = prod(dy.shape[2:]) // max(1, heads)
        gradients = run(tensors, options, upstream, (("d_skip", (heads, width)),))
        if gradients[place] is not None:
            gradients[place] = gradients[place].sum(1)
        return gradients

    return around


def turned(state: Any, wanted: object = True) -> Any:
    """Convert between our state layout and one that has V before K."""
    return (
        state.mT if wanted and isinstance(state, Tensor) and state.ndim == 4 else state
    )


def constant(tensor: Any) -> Any:
    """Detach it: other libraries' updates have no gradients, and raise no error."""
    return tensor.detach() if getattr(tensor, "requires_grad", False) else tensor


def in_one_dtype(*tensors: Any) -> tuple[Sequence[Any], bool]:
    """The peers take mixed dtypes, which become fp32 here. Also returns whether they did.

    Autocast gives them one dtype by itself, and what is no float is left to the checks.
    """
    first, mixed = getattr(tensors[0], "dtype", None), False
    for it in tensors:
        if it is not None and (dtype := getattr(it, "dtype", None)) is not first:
            if dtype not in FLOATS or first not in FLOATS:
                return tensors, False
            mixed = True
    if (
        not mixed
        or any_autocast()
        and torch.is_autocast_enabled(tensors[0].device.type)
    ):
        return tensors, False
    return [None if it is None else it.float() for it in tensors], True


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """`y`, with its dimensions in the order that `x` has them in memory."""
    if x.is_contiguous() and y.is_contiguous():
        return y
    shape, wanted, strides = x.shape, x.stride(), y.stride()
    for inner, outer in permutations(range(len(shape)), 2):
        if strides[inner] > strides[outer] and 0 < wanted[inner] < wanted[outer]:
            if shape[inner] > 1 and shape[outer] > 1:
                return torch.empty_like(x, dtype=y.dtype).copy_(y)
    return y


def count(name: str, value: object) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a whole number from 1")
    return value
