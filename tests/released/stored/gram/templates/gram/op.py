from torch import Tensor

from .._shared.dispatch import steering
from .._shared.launch import gpu
from .._shared.launch.launcher import Launcher
from .._shared.operation import Operation
from .._shared.launch.plan import DoesNotFit
from .._shared.signature import Arguments

RUNTIME = gpu.gpu_of, steering.force, Launcher, DoesNotFit


def gram(x: Tensor, w: Tensor, cu_seqlens: Tensor) -> Tensor:
    (y,) = OPERATION((x, w, cu_seqlens), ())
    return y


def describe(x: Tensor, w: Tensor, cu_seqlens: Tensor) -> Arguments:
    return Arguments([x, w, cu_seqlens], {})


OPERATION = Operation(__package__, describe)
