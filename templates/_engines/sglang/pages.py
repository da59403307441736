"""A cache inside SGLang's pools, so that whatever clears or copies a slot there does so to a row.

A slot of the recurrence's pool is a page with one row of one layer. A slot of the convolution's has
only the number of the row's drafts that stand, which its next call needs wherever it is copied.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 128  # bytes: a line of the L2 cache
# SGLang's kernels want that pool to be `[channels, W - 1]`, in slots of a multiple of 16 bytes.
UNUSED_CHANNELS = 8


def _edges(blank: Any) -> list[int]:
    """Where each of the cache's tensors starts in a page, and the page's end, in bytes."""
    return [0, *accumulate(it.nbytes + -it.nbytes % ALIGNMENT for it in blank.tensors)]


def shapes(blank: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of a slot in the two pools, the second in fp32. `blank` is a cache of one row."""
    words = _edges(blank)[-1] // torch.float32.itemsize
    return (UNUSED_CHANNELS, blank.width - 1), (1, 1, words)


def cache_on(blank: Any, pages: Tensor) -> Any:
    """On one layer's slots."""
    raw = pages.flatten(1).view(torch.uint8)
    return blank.on(
        [
            raw[:, start : start + it.nbytes].view(it.dtype).unflatten(1, it.shape[1:])
            for it, start in zip(blank.tensors, _edges(blank), strict=False)
        ]
    )


def accepted_in(conv: Tensor) -> Tensor:
    """int32, `[slots]`. All layers share the first one's."""
    return conv[0].flatten(1).view(torch.int32)[:, 0]
