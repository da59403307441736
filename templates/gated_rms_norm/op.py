"""The entry point of `gated_rms_norm`."""

from math import prod

from torch import Tensor

from .._shared.checks import flag, mergeable, number
from .._shared.operation import Operation
from .._shared.signature import Arguments, Tensors


def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    """`(x / rms(x) * weight + bias) * activation(z)`, over the last dimension.

    With `gate_first`, the norm of `x * activation(z)`. With `group_size`, each group of so
    many channels has its own `rms`.
    """
    (y,) = OPERATION((x, z, weight, bias), (eps, activation, gate_first, group_size))
    assert y is not None
    return y


def _rows(x: Tensor) -> tuple[int, int]:
    return prod(x.shape[:-2]), prod(x.shape[-2:-1])


def convert(x: Tensor, z: Tensor, *others: Tensor | None) -> Tensors:
    return [mergeable(x, -2), mergeable(z, -2), *others]


def describe(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str,
    gate_first: bool,
    group_size: int | None,
) -> Arguments:
    if not x.ndim:
        raise ValueError("x has no dimensions; expected [..., channels]")
    if z.shape != x.shape:
        raise ValueError(f"z has shape {list(z.shape)}; expected x's, {list(x.shape)}")
    groups, width = 1, x.shape[-1]
    if group_size is not None:
        if not isinstance(group_size, int) or group_size < 1 or width % group_size:
            raise ValueError(
                f"group_size is {group_size!r}; expected a divisor of the {width} channels"
            )
        groups, width = width // group_size, group_size
    views = [it.detach().view(*_rows(x), groups, width) for it in (x, z)]
    values = {
        "eps": number("eps", eps),
        "activation": "silu" if activation == "swish" else activation,
        "gate_first": flag("gate_first", gate_first),
    }
    return Arguments([*views, weight, bias], values, {"y": x.shape})


OPERATION = Operation(__package__, describe, convert)
