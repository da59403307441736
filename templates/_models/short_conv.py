"""The gated convolution of Liquid's models."""

from typing import Any

from torch import Tensor

from .calls import Call
from .parts import beyond_kernels


def objection(layer: Any) -> str | None:
    return beyond_kernels(layer.conv_kernel_size)


def lfm2(layer: Any, call: Call) -> Tensor:
    B, C, x = call.packed(layer.in_proj(call.x)).chunk(3, 2)
    return call.output(layer.out_proj, C * call.convolve(layer.conv, B * x, None))
