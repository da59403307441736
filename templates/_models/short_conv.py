"""LFM2's gated convolution."""

import functools
from typing import Any

from torch import Tensor

from ..causal_conv1d.op import causal_conv1d
from .calls import Call
from .parts import beyond_kernels, taps


def objection(layer: Any) -> str | None:
    return beyond_kernels(layer.conv.kernel_size[0])


def methods(stock: type) -> dict[str, Any]:
    return {"forward": forward}


def forward(
    self: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    call = Call(self, hidden_states, cache, attention_mask, kwargs)
    B, C, x = self.in_proj(call.x).chunk(3, 2)
    weight, bias = taps(self.conv)
    convolution = functools.partial(causal_conv1d, weight=weight, bias=bias)
    y = C * call.convolve(convolution, B * x, weight.shape[1])
    return self.out_proj(call.in_rows(y))
