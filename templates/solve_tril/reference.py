"""The truth for `solve_tril`, and inputs that it is promised on."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def reference(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    *,
    diagonal_blocks: bool = False,
    precision: str = "split",
) -> Tensor:
    B, T, H, BT = A.shape
    size = 16 if diagonal_blocks else BT
    spans = [(0, T)] if cu_seqlens is None else pairwise(cu_seqlens.tolist())
    X = A.new_zeros(B, T, H, size)
    for start, stop in spans:
        for top in range(start, stop, size):
            n, left = min(size, stop - top), (top - start) % BT
            block = A[:, top : top + n, :, left : left + n].transpose(1, 2)
            eye = torch.eye(n, dtype=A.dtype, device=A.device)
            inverse = torch.linalg.solve_triangular(
                block.tril(-1) + eye, eye.expand_as(block), upper=False
            )
            X[:, top : top + n, :, :n] = inverse.transpose(1, 2)
    return X


def fill(case: Any) -> dict[str, Tensor]:
    """Well-conditioned chunks, with numbers above the diagonal that must not count."""
    return {"A": torch.randn(case.B, case.T, case.H, case.BT) / 8}


def arguments(case: Any) -> dict[str, Any]:
    same = "A cu_seqlens diagonal_blocks precision".split()
    dtype = getattr(torch, case.output_dtype)
    return {name: getattr(case, name) for name in same} | {"output_dtype": dtype}
