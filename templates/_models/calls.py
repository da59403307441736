"""What transformers passes to a recurrent layer besides its input: padding, packing, a cache."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._shared.cache import Cache
from .._shared.launch.gpu import INTERPRETED
from .._shared.recurrences import turned
from ..causal_conv1d.op import causal_conv1d
from .bounds import KEYWORD, Bounds, pack, unpack
from .caches import Memory, bounds_with, given_cache
from .drafts import verified
from .known import RANKS
from .parts import convolved_by, is_plain, taps

Scan = Callable[..., tuple[Tensor, Tensor | None]]
Mix = Callable[[Any, "Call"], Tensor]


def forward_of(stock: Any, mix: Mix) -> Any:
    """A layer's `forward`, where `mix(layer, call)` is what it does on the kernels."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        cache = given_cache(kwargs) if cache is None else cache
        mask = kwargs.get("conv_mask", attention_mask)
        plain = functools.partial(stock.forward, self)
        return served(self, mix, plain, hidden_states, cache, mask, kwargs)

    return forward


def served(
    layer: Any,
    mix: Mix | None,
    stock: Callable[..., Tensor],
    x: Tensor,
    cache: Any,
    mask: Tensor | None,
    keywords: dict[str, Any],
) -> Tensor:
    """By `mix` if there is one and kernels can run, else by `stock(x[, cache, mask])`."""
    if (bounds := keywords.get(KEYWORD)) is None:  # the layer is called by itself
        if RANKS in layer.__dict__:
            raise ValueError(
                "a layer with a process_group is called without its model's "
                "keywords; expected a call of the model"
            )
        parts = [] if cache is None else [cache.layers[layer.layer_idx]]
        bounds = bounds_with(parts, x, mask, keywords)
    memory = None if cache is None else Memory(cache, layer, x, bounds)
    if memory is not None and (bounds.packed or bounds.group is not None):
        memory.forgo()
        memory = None
    if mix is not None and (x.is_cuda or INTERPRETED and x.is_cpu):
        return mix(layer, Call(layer, x, bounds, memory))
    if bounds.group is not None:
        raise ValueError(f"a layer's input is on {x.device}; process_group needs a GPU")
    if bounds.offsets is None or memory and len(bounds.offsets) == len(x) + 1:
        return stock(x, cache, mask)
    if memory is not None:
        memory.forgo()
    return _one_by_one(stock, x, bounds)


def _one_by_one(stock: Callable[..., Tensor], x: Tensor, bounds: Bounds) -> Tensor:
    """The stock layer, on each sequence alone."""
    assert bounds.offsets is not None
    row = pack(bounds, x)
    y = torch.zeros_like(row)
    for start, stop in pairwise(bounds.offsets.tolist()):
        if start < stop:
            y[:, start:stop] = stock(row[:, start:stop])
    return unpack(bounds, y, len(x))


class Call:
    """One call of a layer, whose projections take `x`.

    Padding is cheapest to remove before them. But a hook or an adapter may tell rows apart,
    so then it is removed after them, by `packed`.
    """

    def __init__(
        self, layer: Any, x: Tensor, bounds: Bounds, memory: Memory | None
    ) -> None:
        self.bounds, self.memory, self.rows = bounds, memory, x.shape[0]
        self.width: int = getattr(layer, "conv_kernel_size", 1)
        offsets = bounds.offsets
        self.keywords: dict[str, Any] = (
            {} if offsets is None else {"cu_seqlens": offsets}
        )
        if bounds.group is not None:
            self.keywords["process_group"] = bounds.group
        self.early = bounds.order is not None and all(
            is_plain(it) for it in layer.modules() if it is not layer
        )
        self.late = not self.early and (offsets is not None or bounds.real is not None)
        self.x = pack(bounds, x) if self.early else x
        # The mixers have no gradients for an initial state, and only one final state.
        self.fusable = (
            memory is None
            or memory.in_place
            or memory.verifies
            or not (memory.started or memory.records)
        )

    def packed(self, projected: Tensor) -> Tensor:
        """A projection of `x`, as the kernels take it."""
        return self._masked(pack(self.bounds, projected)) if self.late else projected

    def output(self, projection: Any, y: Tensor) -> Tensor:
        if self.early:
            return unpack(self.bounds, projection(y), self.rows)
        return projection(unpack(self.bounds, y, self.rows) if self.late else y)

    def mix(
        self,
        mixer: Callable[..., Any],
        tokens: Sequence[Tensor],
        shape: Callable[[], Sequence[int]],
        new_cache: Callable[..., Cache],
        v_first: bool = False,
    ) -> Tensor | None:
        """`mixer(*tokens, **keywords)`, which convolves the first. None if it cannot serve.

        `shape()` is one cached state's, and a `v_first` cache holds each state transposed.
        `new_cache(rows, **keywords)` makes the mixer's own cache, for drafts.
        """
        memory, x = self.memory, tokens[0]
        if memory is None:
            return mixer(*tokens, **self.keywords)
        if memory.in_place:
            state = turned(memory.state(x, shape), v_first)
            window = memory.window(x, self.width)
            return mixer(*tokens, state=state, conv_state=window, **self.keywords)
        if memory.verifies:
            fitting = functools.partial(new_cache, self.rows, width=self.width)
            y = verified(memory.layer, mixer, tokens, fitting, v_first)
            if y is not None:
                memory.append(x, self.width)
            return y
        y, final = mixer(*tokens, output_final_state=True, **self.keywords)
        memory.exchange_window(x, self.width)
        memory.keep([turned(final, v_first).contiguous()])
        return y

    def convolve(
        self, module: Any, x: Tensor, activation: str | None, adds: bool = False
    ) -> Tensor:
        """What the `Conv1d` makes of `x`, continuing the cache. It `adds` `x` to that."""
        memory, readable = self.memory, is_plain(module, offloaded=True)
        window = before = None
        if memory is not None and memory.in_place and readable:
            window = memory.window(x, self.width)
        elif memory is not None:
            before = memory.exchange_window(x, self.width)
        if not readable:
            if self.bounds.group is not None:
                raise ValueError(
                    "a convolution has a hook or an adapter, which would see only its "
                    "rank's segment; expected none with process_group"
                )
            y = convolved_by(module, x, before, self.bounds, self.width - 1)
            y = torch.nn.functional.silu(y) if activation else y
            return self._masked(y + x if adds else y)
        y, _ = causal_conv1d(
            x,
            *taps(module),
            activation=activation,
            residual=x if adds else None,
            initial_state=before,
            state=window,
            **self.keywords,
        )
        return self._masked(y)

    def scan(
        self,
        scan: Scan,
        tensors: Sequence[Tensor],
        shape: Callable[[], Sequence[int]],
        v_first: bool = False,
    ) -> Tensor:
        """`scan(*tensors, **keywords)`, continuing the cache. The rest is as for `mix`."""
        memory = self.memory
        if memory is None:
            return scan(*tensors, **self.keywords)[0]
        if memory.in_place:
            state = turned(memory.state(tensors[0], shape), v_first)
            return scan(*tensors, state=state, **self.keywords)[0]
        last = turned(memory.last_state(), v_first)
        outputs, finals = [], []
        for piece in memory.pieces():
            parts = [
                it if piece is None else it[:, piece].contiguous() for it in tensors
            ]
            y, last = scan(
                *parts, initial_state=last, output_final_state=True, **self.keywords
            )
            finals.append(turned(last, v_first).contiguous())
            last = turned(finals[-1], v_first)
            outputs.append(y)
        memory.keep(finals)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _masked(self, x: Tensor) -> Tensor:
        """Zeros for padding that stays in its place."""
        real = self.bounds.real
        if real is None or self.bounds.offsets is not None:
            return x
        return torch.where(real.view(*real.shape, *[1] * (x.ndim - 2)), x, 0)
