from torch import Tensor

from .._shared.operation import Operation
from .._shared.signature import Arguments


def swiglu(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    (y,) = OPERATION((gate.flatten(0, -2), up.flatten(0, -2)), (activation,))
    return y.view(gate.shape)


def describe(gate: Tensor, up: Tensor, activation: str) -> Arguments:
    return Arguments([gate, up], {"activation": activation})


OPERATION = Operation(__package__, describe)
