"""The entry point of `sketched_linear`."""

from math import prod

from torch import Tensor

from .._shared.checks import mergeable
from .._shared.operation import Operation, autocast
from .._shared.signature import Arguments, Tensors


def sketched_linear(
    x: Tensor,
    S1s: Tensor,
    S2s: Tensor,
    U1s: Tensor,
    U2s: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str = "split",
) -> Tensor:
    """`sum(x @ S1s[l] @ U1s[l] + x @ U2s[l] @ S2s[l]) / 2L + bias`."""
    y, _ = OPERATION(autocast(x, S1s, S2s, U1s, U2s, bias), (precision,))
    assert y is not None
    return y


def convert(x: Tensor, *others: Tensor | None) -> Tensors:
    return [mergeable(x, -1), *others]


def _matrix(x: Tensor) -> tuple[int, int]:
    return prod(x.shape[:-1]), x.shape[-1]


def describe(
    x: Tensor,
    S1s: Tensor,
    S2s: Tensor,
    U1s: Tensor,
    U2s: Tensor,
    bias: Tensor | None,
    precision: str,
) -> Arguments:
    if not x.ndim:
        raise ValueError("x has no dimensions; expected [..., inputs]")
    if bias is not None and bias.ndim == 2 and bias.shape[0] == 1:
        bias = bias.detach()[0]
    return Arguments(
        [x.detach().view(_matrix(x)), S1s, S2s, U1s, U2s, bias],
        {"precision": precision},
        {"y": [*x.shape[:-1], *S2s.shape[-1:]]},
    )


OPERATION = Operation(__package__, describe, convert, independent="rows")
