"""From an entry's `layout` and `strides` to assumptions about one tensor's strides."""

import math
from collections.abc import Mapping

from kernfit.config.spelling import bounded, is_dynamic, limit, named, whole, word
from kernfit.errors import UserError, quoted, suggest
from kernfit.spec import DYNAMIC, Family, Input, Size
from kernfit.templates._shared.assumptions import MultipleOf, Product

CONTIGUOUS, STRIDED = "contiguous", "strided"
Stride = int | Product | MultipleOf | None  # None is dynamic


def layout_names(tensor: Input) -> list[str]:
    return [CONTIGUOUS, *tensor.layouts, STRIDED, DYNAMIC]


def strides_of(
    family: Family,
    tensor: Input,
    layout: str,
    overrides: Mapping[str, object],
    sizes: Mapping[str, int],
) -> dict[str, Stride]:
    """A stride for each dimension. `sizes` are the fixed ones.

    A dimension that is not set continues from the one inside it, so setting one
    stride moves all that lie outside it.
    """
    order = tensor.layouts.get(layout, tensor.shape).split()
    strides: dict[str, Stride] = dict.fromkeys(tensor.dims, 0)
    following: Stride = 1
    for dim in [*reversed(order), *(it for it in tensor.dims if it not in order)]:
        if dim in overrides:
            stride = _read(overrides[dim], following, family, sizes)
        elif dim not in order:
            stride = 0
        elif layout == DYNAMIC:
            stride = None
        elif layout == STRIDED and dim != order[-1]:
            stride = MultipleOf(8)
        else:
            stride = following
        strides[dim] = stride
        if stride != 0:
            following = _times(stride, dim, sizes)
    return strides


def _times(stride: Stride, dim: str, sizes: Mapping[str, int]) -> Stride:
    if isinstance(stride, int):
        return _product(stride, [dim], sizes)
    if isinstance(stride, Product):
        return _product(stride.n, [*stride.sizes, dim], sizes)
    return stride


def _product(n: int, names: list[str], sizes: Mapping[str, int]) -> int | Product:
    n *= math.prod(sizes.get(it, 1) for it in names)
    dynamic = tuple(sorted(it for it in names if it not in sizes))
    return Product(n, dynamic) if dynamic and n else n


def _read(
    value: object, following: Stride, family: Family, sizes: Mapping[str, int]
) -> Stride:
    if is_dynamic(value):
        return None
    if word(value) == CONTIGUOUS:
        return following
    if word(value) == "broadcast":
        return 0
    if isinstance(multiple := limit(value), MultipleOf):
        return multiple
    n, names = 1, []
    known = [it.name for it in family.all(Size)]
    for factor in str(value).split("*"):
        if (number := whole(factor)) is not None:
            n = bounded(n * number, 0)
        elif word(factor) in map(word, known):
            names.append(named(factor, known, "size"))
        else:
            valid = [*known, CONTIGUOUS, "broadcast", "multiple of 8", DYNAMIC]
            raise UserError(
                f"{quoted(value)} is not a stride, such as 1 or '3 * {known[-1]}'; "
                + suggest(factor.strip(), valid)
            )
    return _product(n, names, sizes)
