"""RecurrentGemma's recurrent block: a convolution, and the RG-LRU.

`h = a * h + sqrt(1 - a²) * gate * x`, where a sequence's first input is not scaled by the root.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..selective_scan.op import selective_scan
from .bounds import can_wait, pack
from .cache_layers import FROM_STOCK, count, layer_in
from .caches import given_cache
from .calls import Call, served
from .known import RANKS
from .parts import beyond_kernels, is_plain, weights_of

SHARPNESS = 8.0  # the power of its channel's decay that `a` has where its gate is open
STEEPEST = 1000.0  # slope of the root, for the gradients
FORGETTING = 100.0  # a rate that leaves nothing of a state
_GATES = [f"{a}_gate_{b}" for a in ("input", "recurrent") for b in ("weight", "bias")]


def objection(layer: Any) -> str | None:
    return beyond_kernels(layer.conv1d_width)


def methods(stock: Any) -> dict[str, Any]:
    def forward(
        self: Any,
        input_states: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool = True,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        x, cache, mask = input_states, given_cache(kwargs), attention_mask
        if RANKS in self.__dict__:
            raise ValueError(
                "the RG-LRU has a process_group, and cannot tell a sequence's first "
                "token from a segment's; expected `accelerate` without one"
            )
        positions = _columns(x) if position_ids is None else position_ids
        if cache is not None:
            layer_in(cache, self.layer_idx)
        readable = is_plain(self.rg_lru, offloaded=True)
        mix = functools.partial(_mix, x, positions) if readable else None
        plain = functools.partial(_by_stock, stock, self, x, positions)
        mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        keywords = kwargs | {"position_ids": position_ids}
        return served(self, mix, plain, x, cache, mask, keywords), None

    return {"forward": forward}


def _columns(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)[None]


def _by_stock(
    stock: Any,
    layer: Any,
    whole: Tensor,
    positions: Tensor,
    x: Tensor,
    cache: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`x` is the `whole` input, or one of its sequences."""
    if cache is not None:
        if cache.layers[layer.layer_idx].recurrent_states[0] is not None:
            raise ValueError(
                "the RG-LRU has got a hook or left the GPU since its cache was filled, "
                "and the stock code cannot read that; expected a new cache"
            )
        count(cache, layer.layer_idx, x)
    positions = positions if x is whole else _columns(x)
    return stock.forward(layer, x, positions, mask, cache is not None)[0]


def _mix(rows: Tensor, positions: Tensor, layer: Any, call: Call) -> Tensor:
    memory, call.width = call.memory, layer.conv1d_width
    if memory is not None and not memory.started and can_wait(rows):
        later = memory.cache.layers[memory.index :]
        if any(it.get_seq_length() for it in later if hasattr(it, "keys")):
            raise ValueError(FROM_STOCK)
    z = call.packed(layer.act_fn(layer.linear_y(call.x)))
    x = call.convolve(layer.conv_1d, call.packed(layer.linear_x(call.x)), None)
    decay, *gates = weights_of(layer.rg_lru, "recurrent_param", *_GATES)
    rate = SHARPNESS * softplus(decay.float()) * _gate(x, *gates[2:])
    first = _firsts(call, rows, positions)[..., None]
    scale = torch.where(first, 1.0, _root(-torch.expm1(-2 * rate)))
    inputs = (x * _gate(x, *gates[:2]) * scale).to(x.dtype)
    A = rate.new_full((x.shape[2], 1), -1.0)
    scan = functools.partial(selective_scan, A=A, B=None, C=None)
    tensors = [inputs, torch.where(first, FORGETTING, rate)]
    return call.output(layer.linear_out, call.scan(scan, tensors, lambda: A.shape) * z)


def _gate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In fp32. The weight has a block for each head."""
    y = torch.einsum("bthi,hio->btho", x.unflatten(2, bias.shape), weight)
    return (y.float() + bias).sigmoid().flatten(2).contiguous()


def _root(x: Tensor) -> Tensor:
    """A square root whose slope is bounded."""
    least, fixed = (2 * STEEPEST) ** -2, x.detach()
    steep = fixed.sqrt() + STEEPEST * (x - fixed)
    return torch.where(x < least, steep, x.clamp(min=least).sqrt())


def _firsts(call: Call, rows: Tensor, positions: Tensor) -> Tensor:
    """The tokens at position 0, and those that begin a sequence within a row."""
    bounds, shape = call.bounds, rows.shape[:2]
    first = pack(bounds, positions.to(rows.device).expand(shape)) == 0
    if bounds.offsets is None or call.memory is not None and call.memory.started:
        return first
    tokens = first.shape[1]
    begins = first.new_zeros(tokens + 1)
    begins = begins.index_fill(0, bounds.offsets.long().clamp(max=tokens), True)
    return first | begins[:tokens] & (pack(bounds, _columns(rows).expand(shape)) > 0)
