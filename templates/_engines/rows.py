"""A row of a cache as one run of bytes, which an engine can page and copy. `blank` is a cache of one row."""

from itertools import accumulate
from typing import Any

from torch import Tensor

ALIGNMENT = 128  # of each tensor, in bytes: a line of the L2 cache


def _starts(blank: Any) -> list[int]:
    """Of each tensor, and of the next row."""
    return [0, *accumulate(it.nbytes + -it.nbytes % ALIGNMENT for it in blank.tensors)]


def row_bytes(blank: Any) -> int:
    return _starts(blank)[-1]


def cache_on_bytes(blank: Any, rows: Tensor) -> Any:
    """`rows` is uint8, `[rows, bytes]`."""
    views = [
        rows[:, start : start + it.nbytes].view(it.dtype).unflatten(1, it.shape[1:])
        for it, start in zip(blank.tensors, _starts(blank), strict=False)
    ]
    return blank.on(views)
