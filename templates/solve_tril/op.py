"""The entry point of `solve_tril`."""

import torch
from torch import Tensor

from .._shared.checks import flag
from .._shared.operation import Operation
from .._shared.signature import Arguments, dtype_name


def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    *,
    diagonal_blocks: bool = False,
    precision: str = "split",
) -> Tensor:
    """The inverse of `I + A` for each chunk of `BT` rows of `A`, `[B, T, H, BT]`.

    What lies on or above the diagonal is ignored, and so is `chunk_indices`.
    """
    if chunk_indices is not None and not isinstance(chunk_indices, Tensor):
        raise TypeError(
            f"chunk_indices is {chunk_indices!r}; expected a tensor or None "
            "(pass a dtype as output_dtype=...)"
        )
    (X,) = OPERATION((A, cu_seqlens), (output_dtype, diagonal_blocks, precision))
    assert X is not None
    return X


def describe(
    A: Tensor,
    cu_seqlens: Tensor | None,
    output_dtype: torch.dtype | None,
    diagonal_blocks: bool,
    precision: str,
) -> Arguments:
    if not isinstance(output_dtype, torch.dtype | None):
        raise TypeError(f"output_dtype is {output_dtype!r}; expected a dtype or None")
    own = A.dtype if A.dtype in (torch.float16, torch.bfloat16) else torch.float32
    values = {
        "output_dtype": dtype_name(output_dtype or own),
        "diagonal_blocks": flag("diagonal_blocks", diagonal_blocks),
        "precision": precision,
    }
    return Arguments([A, cu_seqlens], values)


OPERATION = Operation(__package__, describe)
