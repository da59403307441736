"""Padding and packing for FLA's layers, which know only a mask or offsets into one row."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from .bounds import KEYWORD, find_bounds, pack, unpack
from .rebinding import rebound

# Of a layer, its input and offsets. None where it does not apply.
Fused = Callable[[Any, Tensor, Tensor | None], Tensor | None]


def forward_of(stock: Any, drop_ins: ModuleType, fused: Fused | None = None) -> Any:
    """FLA's own `forward` on the drop-in names, or without a cache `fused`."""
    separate = rebound(
        stock.forward,
        drop_ins,
        unpad_hidden_states=_unpadded,
        repad_hidden_states=_repadded,
    )

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        *others: Any,
        **kwargs: Any,
    ) -> Any:
        (rows, length, _), cache = hidden_states.shape, past_key_values
        bounds = kwargs.pop(KEYWORD, None)
        if bounds is None:  # the layer is called by itself
            bounds = find_bounds(hidden_states, attention_mask, kwargs)
        x, offsets = pack(bounds, hidden_states), bounds.offsets
        y = fused(self, x, offsets) if fused and cache is None else None
        if y is not None:
            return unpack(bounds, y, rows), None, None

        if bounds.order is not None:
            # FLA's own kernels leave what no sequence covers unwritten.
            tokens = int(offsets[-1]) if bounds.tokens is None else bounds.tokens
            x = x[:, : max(1, tokens)]
        earlier = None
        if attention_mask is not None and hasattr(self, "rotary"):
            # Retention counts the padding in it, to find each row's position.
            earlier = attention_mask[:, :-length]
        kwargs["cu_seqlens"] = offsets
        y, _, cache = separate(self, x, earlier, cache, *others, **kwargs)
        if cache is not None and x.shape[1] != length:
            cache.update(layer_idx=self.layer_idx, offset=length - x.shape[1])
        if bounds.order is not None:
            y = pad(y, (0, 0, 0, rows * length - y.shape[1]))
        return unpack(bounds, y, rows), None, cache

    return forward


def _unpadded(hidden_states: Tensor, cu_seqlens: Any, *_: Any, **__: Any) -> Any:
    """The input is already unpadded. The second result only signals that there is a mask."""
    return hidden_states, True, cu_seqlens


def _repadded(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states
