"""MiniMax's lightning attention: linear attention with a fixed decay for each head."""

import functools
from typing import Any

from torch import Tensor

from ..gated_attention.op import gated_attention
from ..gated_rms_norm.op import gated_rms_norm
from .cache_layers import FROM_STOCK, count, layer_in
from .caches import given_cache
from .calls import Call, served
from .parts import beyond_kernels, is_plain


def objection(layer: Any) -> str | None:
    return beyond_kernels(K=layer.head_dim, V=layer.head_dim)


def methods(stock: Any) -> dict[str, Any]:
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        x, index = hidden_states, self.layer_idx
        cache = given_cache(kwargs) if cache is None else cache
        if cache is not None:
            _make_room(cache, index)
        plain = functools.partial(_by_stock, stock, self)
        y = served(self, _mix, plain, x, cache, attention_mask, kwargs)
        if cache is not None:
            count(cache, index, x)
        return y, None

    return {"forward": forward, "kernfit_derive_buffers": _derive_buffers}


def _make_room(cache: Any, index: int) -> None:
    is_new = not hasattr(layer_in(cache, index), "kernfit_packing")
    if is_new and any(isinstance(it, Tensor) for it in cache.linear_cache[index:]):
        raise ValueError(FROM_STOCK)


def _by_stock(
    stock: Any, layer: Any, x: Tensor, cache: Any = None, mask: Tensor | None = None
) -> Tensor:
    if cache is not None and not cache.has_previous_state(layer.layer_idx):
        cache.set_linear_cache(layer.layer_idx, None)
    return stock.forward(layer, x, None, mask, cache)[0]


def _mix(layer: Any, call: Call) -> Tensor:
    heads, size, norm = layer.num_attention_heads, layer.head_dim, layer.norm
    qkv = call.packed(layer.act_fn(layer.qkv_proj(call.x)))
    z = call.packed(layer.output_gate(call.x))
    g = -layer.slope_rate.float().view(heads)
    scan = functools.partial(gated_attention, g=g, scale=1.0)
    tensors = qkv.unflatten(2, (heads, -1)).chunk(3, 3)
    o = call.scan(scan, tensors, lambda: (heads, size, size)).flatten(2)
    if not is_plain(norm):
        return call.output(layer.out_proj, norm(o) * z.sigmoid())
    eps = norm.variance_epsilon
    y = gated_rms_norm(o, z, norm.weight, eps=eps, activation="sigmoid")
    return call.output(layer.out_proj, y)


def _derive_buffers(layer: Any) -> None:
    """For the probe. The stock code reads powers of the decay, which must follow its rate."""
    rate = layer.slope_rate.abs_().div_(4)
    with rate.device:  # which the stock code may not name
        factors = layer.decay_factors(rate)
    layer.query_decay, layer.key_decay, layer.diagonal_decay = factors
