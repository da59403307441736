"""A cache inside SGLang's pools, so that whatever clears or copies a slot there does so to a row.

A slot of the recurrence's pool is a page with one row of one layer. A slot of the convolution's has
only the number of the row's drafts that stand, which its next call needs wherever it is copied.
"""

from typing import Any

import torch
from torch import Tensor

from ..rows import cache_on_bytes, row_bytes

# SGLang's kernels want that pool to be `[channels, W - 1]`, in slots of a multiple of 16 bytes.
UNUSED_CHANNELS = 8


def shapes(blank: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of a slot in the two pools, the second in fp32. `blank` is a cache of one row."""
    words = row_bytes(blank) // torch.float32.itemsize
    return (UNUSED_CHANNELS, blank.width - 1), (1, 1, words)


def cache_on(blank: Any, pages: Tensor) -> Any:
    """On one layer's slots."""
    return cache_on_bytes(blank, pages.flatten(1).view(torch.uint8))


def accepted_in(conv: Tensor) -> Tensor:
    """int32, `[slots]`. All layers share the first one's."""
    return conv[0].flatten(1).view(torch.int32)[:, 0]
