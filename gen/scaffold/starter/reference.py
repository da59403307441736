"""The truth. It gets the operation's arguments, with the tensors in float64."""

from torch import Tensor


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    y = scale * x * weight
    return y if bias is None else y + bias
