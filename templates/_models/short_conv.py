"""Layers that only convolve: Liquid's, with two gates, and Inkling's, with a residual."""

from typing import Any

import torch
from torch import Tensor

from .calls import Call
from .parts import beyond_kernels


def objection(layer: Any) -> str | None:
    return beyond_kernels(layer.conv_kernel_size)


def lfm2(layer: Any, call: Call) -> Tensor:
    B, C, x = call.packed(layer.in_proj(call.x)).chunk(3, 2)
    return call.output(layer.out_proj, C * call.convolve(layer.conv, B * x, None))


def inkling(layer: Any, call: Call) -> Tensor:
    """The stock layer works in fp32. So does the kernel, with no copy of `x`."""
    if call.memory is not None:
        call.memory.window_dtype = torch.float32
    y = call.convolve(layer.conv1d, call.packed(call.x), None, adds=True)
    return call.output(lambda it: it.to(call.x.dtype), y)
