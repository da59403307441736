"""The entry point of `mul_sum`."""

import functools
import operator
from itertools import zip_longest
from typing import Any

import torch

from .._shared.operation import Operation
from .._shared.signature import Arguments

MOST_DIMS = 6


def mul_sum(x0: torch.Tensor, x1: torch.Tensor, dim: int = 1) -> torch.Tensor:
    """`(x0 * x1).sum(dim)`, with products and sum in fp32 and one rounding."""
    if type(dim) is not int:  # checked here, as the cache takes 1.0 and True for 1
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"dim is {dim!r}; expected an integer")
        dim = operator.index(dim)
    (y,) = OPERATION((x0, x1), (dim,))
    assert y is not None
    if x0.ndim and x1.ndim or x0.ndim == x1.ndim:
        return y
    return y.to((x0 if x0.ndim else x1).dtype)  # a scalar promotes nothing


def describe(x0: torch.Tensor, x1: torch.Tensor, dim: int) -> Arguments:
    shape = _broadcast(x0, x1)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"dim is {dim}; expected {-len(shape)} to {len(shape) - 1} for shape {shape}"
        )
    dim %= len(shape)
    views = [_canonical(x.detach().expand(shape), dim) for x in (x0, x1)]
    return Arguments(views, shapes={"y": shape[:dim] + shape[dim + 1 :]})


def _broadcast(x0: torch.Tensor, x1: torch.Tensor) -> list[int]:
    for name, x in (("x0", x0), ("x1", x1)):
        if x.ndim > MOST_DIMS:
            raise ValueError(
                f"{name} has {x.ndim} dimensions; expected at most {MOST_DIMS}"
            )
    shape: list[int] = []
    for a, b in zip_longest(reversed(x0.shape), reversed(x1.shape), fillvalue=1):
        if a != 1 and b != 1 and a != b:
            raise ValueError(
                f"x1 has shape {list(x1.shape)}; expected one that broadcasts "
                f"with x0's, {list(x0.shape)}"
            )
        shape.insert(0, b if a == 1 else a)
    return shape or [1]


def slots(ndim: int, dim: int) -> list[int | None]:
    """Which dimension is outer, middle, batch, terms, rows and cols, if any."""
    before: list[int | None] = [*range(dim)]
    after: list[int | None] = [*range(dim + 1, ndim)]
    padding = min(max(2 - len(after), 0), MOST_DIMS - ndim)
    kept = [*[None] * 5, *before, *[None] * padding, *after][-5:]
    return [*kept[:3], dim, *kept[3:]]


def _canonical(x: torch.Tensor, dim: int) -> torch.Tensor:
    order = slots(x.ndim, dim)
    present = x.permute([it for it in order if it is not None])
    return present[tuple(None if it is None else slice(None) for it in order)]


def around_backward(run: Any, tensors: Any, options: Any, upstream: Any) -> Any:
    """The kernels take a stride of 0 for broadcasting, so an expanded operand is copied."""
    x0, x1 = tensors
    if not (x0.numel() and x1.numel()):
        return [x.new_zeros(x.shape) for x in tensors]
    gradients = run([_whole(x0), _whole(x1)], options, upstream)
    if (order := _other_order(max(1, x0.ndim, x1.ndim), options[0])) is None:
        return gradients
    return [it if it is None else _restored(it, order) for it in gradients]


def _whole(x: torch.Tensor) -> torch.Tensor:
    if 0 not in x.stride():
        return x
    steps = zip(x.shape, x.stride(), strict=True)
    return x.contiguous() if any(n > 1 and not step for n, step in steps) else x


@functools.cache
def _other_order(ndim: int, dim: int) -> list[int] | None:
    order = [it for it in slots(ndim, dim % ndim) if it is not None]
    return None if order == sorted(order) else order


def _restored(gradient: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The kernels write a gradient with its dimensions in their own order."""
    shape = [1] * (len(order) - gradient.ndim) + list(gradient.shape)
    written = gradient.view([shape[it] for it in order])
    back = [order.index(it) for it in range(len(order))]
    return written.permute(back).contiguous().view(gradient.shape)


OPERATION = Operation(__package__, describe, around_backward=around_backward)
