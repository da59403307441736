"""What transformers passes to a recurrent layer besides its input: padding, packing, a cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._shared.recurrences import turned
from .caches import Memory

Scan = Callable[..., tuple[Tensor, Tensor | None]]


class Call:
    """One call of a layer. `x` is its input, with zeros for padding.

    `bounds` are the keywords that keep packed sequences apart. A layer that cannot take
    `seq_idx` for them is not `labelled`.
    """

    def __init__(
        self,
        layer: Any,
        x: Tensor,
        cache: Any,
        mask: Tensor | None,
        keywords: dict[str, Any],
        labelled: bool = True,
    ) -> None:
        if cache is None:  # its names before transformers settled on one
            cache = keywords.get("cache_params", keywords.get("past_key_values"))
        self.rows, self.mask = x.shape[0], mask
        self.bounds = _bounds(keywords, self.rows, mask, cache, labelled)
        self.joined = self.rows > 1 and "cu_seqlens" in self.bounds
        if self.joined:
            x = x.flatten(0, 1)[None]
            self.mask = None if mask is None else mask.flatten()[None]
        self.x = self.masked(x)
        self.memory = None if cache is None else Memory(cache, layer.layer_idx)
        if self.memory is not None and self.bounds:
            self.memory.forgo()
            self.memory = None
        # The mixers have no final states, and so no gradients along with a cache.
        self.fusable = self.memory is None or self.memory.in_place

    def masked(self, x: Tensor) -> Tensor:
        return x if self.mask is None else (x * self.mask[:, :, None]).to(x.dtype)

    def in_rows(self, y: Tensor) -> Tensor:
        return y.view(self.rows, -1, y.shape[-1]) if self.joined else y

    def states(
        self, x: Tensor, width: int, shape: Sequence[int], v_first: bool = False
    ) -> dict[str, Any]:
        """A mixer's keywords. `x` is what it convolves, and `shape` one cached state's."""
        if self.memory is None:
            return self.bounds
        state = self.memory.state(x, shape)
        return {
            "conv_state": self.memory.window(x, width),
            "state": turned(state, v_first),
        }

    def convolve(self, convolution: Scan, x: Tensor, width: int) -> Tensor:
        """`convolution(x, **keywords)`, continuing the cache."""
        memory = self.memory
        if memory is None:
            return convolution(x, **self.bounds)[0]
        if memory.in_place:
            return convolution(x, state=memory.window(x, width))[0]
        return convolution(x, initial_state=memory.exchange_window(x, width))[0]

    def scan(
        self,
        scan: Scan,
        tensors: Sequence[Tensor],
        shape: Sequence[int],
        v_first: bool = False,
    ) -> Tensor:
        """`scan(*tensors, stepping, **keywords)`, continuing the cache.

        `stepping` says that transformers would use its kernel for single tokens. A `v_first`
        cache holds each state transposed.
        """
        memory = self.memory
        if memory is None:
            return scan(*tensors, False, **self.bounds)[0]
        if memory.in_place:
            state = turned(memory.state(tensors[0], shape), v_first)
            return scan(*tensors, self.stepping(), state=state)[0]
        last = turned(memory.last_state(), v_first)
        outputs, finals = [], []
        for piece, stepping in memory.pieces(self.x.shape[1]):
            parts = [
                it if piece is None else it[:, piece].contiguous() for it in tensors
            ]
            y, last = scan(
                *parts, stepping, initial_state=last, output_final_state=True
            )
            finals.append(turned(last, v_first).contiguous())
            last = turned(finals[-1], v_first)
            outputs.append(y)
        memory.keep(finals)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def stepping(self) -> bool:
        return self.memory is not None and self.memory.started and self.x.shape[1] == 1


def _bounds(
    keywords: dict[str, Any], rows: int, mask: Tensor | None, cache: Any, labelled: bool
) -> dict[str, Any]:
    offsets, labels = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
    if offsets is None:
        offsets = keywords.get("cu_seqlens")
    if offsets is not None:
        if rows > 1 and mask is not None:
            raise ValueError(
                "cu_seq_lens_q is given for several padded rows; expected seq_idx, as "
                "offsets may or may not count the padding"
            )
        alone = rows == 1 and len(offsets) == 2  # which a cache can hold
        return {} if alone and cache is not None else {"cu_seqlens": offsets}
    if labels is None:
        return {}
    return {"seq_idx": labels} if labelled else {"cu_seqlens": _offsets(labels)}


def _offsets(labels: Tensor) -> Tensor:
    """Into all rows, joined. This waits for the GPU."""
    starts = labels.diff(dim=1, prepend=labels[:, :1] - 1).flatten().nonzero()[:, 0]
    return torch.cat([starts, starts.new_full([1], labels.numel())])
