"""What a layer keeps in a page of vLLM: a row of kernfit's cache, or vLLM's own states.

Page 0 is vLLM's padding. The mixers get the pages from 1 on, so that its slot is -1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..rows import ALIGNMENT, cache_on_bytes, row_bytes

MARKS = ALIGNMENT // 4  # of the ruler, in int32
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class PoolPages:
    """The convolution's window and the state, where other components expect them."""

    channels_first: bool

    def states(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """As the mixers' keywords."""
        window, state = (it[1:] for it in tensors)
        window = window if self.channels_first else window.mT
        return {"conv_state": window, "state": state.mT}

    def __str__(self) -> str:
        return "vLLM's own states"


@dataclass(frozen=True)
class CachePages:
    """All tensors of a row as one run of bytes, and then a ruler.

    vLLM launches programs for each tensor of a page twice in a step, whether it copies or not.
    So it sees only two.

    A copy of a row holds all drafts of its last call. vLLM says how many of them stand only by
    shifting the convolution's window that far. It takes the ruler, which counts 0, 1, 2 and so
    on, for that window. The first mark of any copy then says how many stand.
    """

    blank: Any  # a cache of one row, on the meta device
    channels_first: bool
    dtypes = torch.uint8, torch.int32

    @property
    def shapes(self) -> Shapes:
        return (row_bytes(self.blank),), (
            (1, MARKS) if self.channels_first else (MARKS, 1)
        )

    def states(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        return {"cache": cache_on_bytes(self.blank, tensors[0][1:])}

    @staticmethod
    def rulers(tensors: Sequence[Tensor]) -> Tensor:
        """`[pages, MARKS]`."""
        return tensors[1].flatten(1)

    def __str__(self) -> str:
        return f"a cache of {row_bytes(self.blank) / 2**20:.2f} MiB a page"


Pages = PoolPages | CachePages


def pages_in(layer: Any) -> Pages | None:
    """None unless kernfit serves it."""
    return getattr(layer, "kernfit_pages", None)
