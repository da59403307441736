"""`solve_tril` with the arguments of fla-core 0.6."""

import torch
from torch import Tensor

from .._shared.signature import either
from .op import solve_tril as invert

__all__ = ["solve_tril"]

PRECISIONS = {
    None: "split",
    "ieee": "ieee",
    "tf32x3": "split",
    "bf16x3": "split",
    "tf32": "tf32",
}
METHODS = (None, "forward_substitution", "recursive_doubling")


def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
) -> Tensor:
    """The inverse of `I + A` for each chunk of `BT` rows of `A`, `[B, T, H, BT]`.

    `method` and `use_graph` change nothing: both methods define the same inverse, and
    any call can be captured in a graph.
    """
    _check("dot_precision", dot_precision, tuple(PRECISIONS))
    _check("method", method, METHODS)
    precision = PRECISIONS[dot_precision]
    return invert(A, cu_seqlens, chunk_indices, output_dtype, precision=precision)


def _check(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        expected = either([repr(it) for it in choices])
        raise ValueError(f"{name} is {value!r}; expected {expected}")
