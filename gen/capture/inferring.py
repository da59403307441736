"""From the strides that calls had to an entry's `layout` and `strides`."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernfit.config import layouts
from kernfit.config.layouts import CONTIGUOUS, Stride
from kernfit.spec import DYNAMIC, Family, Input
from kernfit.templates._shared.assumptions import Facts, MultipleOf, Product

Sizes = Mapping[str, int]  # the fixed ones
Readings = dict[str, set[int | Product]]  # for each stride, the formulas that give it
WIDEST = 16  # Triton makes no use of a larger divisor


def _fact(tensor: Input, dim: str) -> str:
    return f"{tensor.name}_stride_{dim}"


def _product(n: int, names: Iterable[str]) -> int | Product:
    ordered = tuple(sorted(names))
    return Product(n, ordered) if ordered else n


def readings(family: Family, call: Facts, sizes: Sizes) -> Readings:
    """A stride may be a number times any of the open sizes that lie inside it."""
    found: Readings = {}
    for tensor in family.all(Input):
        for dim in tensor.dims:
            if (stride := call.get(_fact(tensor, dim))) is None:
                continue
            inside = [
                it
                for it in tensor.dims
                if it != dim
                and it not in sizes
                and 0 < call.get(_fact(tensor, it), 1) <= stride
            ]
            found[_fact(tensor, dim)] = {
                _product(stride // factor, names)
                for count in range(len(inside) + 1)
                for names in itertools.combinations(inside, count)
                if stride % (factor := math.prod(call[it] for it in names)) == 0
            }
    return found


def common(a: Readings, b: Readings) -> Readings:
    """The formulas that suit both. A stride that one lacks suits any."""
    return a | b | {fact: a[fact] & b[fact] for fact in a.keys() & b.keys()}


def _suiting_all(family: Family, calls: Sequence[Facts], sizes: Sizes) -> Readings:
    return functools.reduce(common, (readings(family, it, sizes) for it in calls), {})


def is_padded(family: Family, calls: Sequence[Facts], sizes: Sizes) -> bool:
    """Whether some stride of these calls may be one such as `T + 4`."""
    seen = _suiting_all(family, calls, sizes)
    return any(
        _padded(tensor, dim, seen, calls, sizes)
        for tensor in family.all(Input)
        for dim in tensor.dims
        if _fact(tensor, dim) in seen
    )


def _padded(
    tensor: Input, dim: str, seen: Readings, calls: Sequence[Facts], sizes: Sizes
) -> int:
    """What a stride would grow by with an open size that it always exceeds alike, or 0.

    No formula describes that, and at a single size it passes for a constant.
    """
    fact = _fact(tensor, dim)
    for inner in tensor.dims:
        if inner == dim or inner in sizes or _is_factor(tensor, inner, seen, calls):
            continue
        found = set()
        for call in calls:
            unit, stride = call.get(_fact(tensor, inner), 0), call.get(fact, 0)
            if 0 < unit < stride:
                step = unit * math.prod(
                    call[it]
                    for it in tensor.dims
                    if unit < call.get(_fact(tensor, it), 0) < stride
                )
                found.add((step, stride - step * call[inner]))
        if len(found) == 1 and min(only := found.pop()) > 0:
            return only[0]
    return 0


def _is_factor(
    tensor: Input, inner: str, seen: Readings, calls: Sequence[Facts]
) -> bool:
    """Of every stride outside it. Of one alone, it may be so by chance."""
    return all(
        any(isinstance(it, Product) and inner in it.sizes for it in seen[fact])
        for call in calls
        for fact in (_fact(tensor, dim) for dim in tensor.dims)
        if 0 < call.get(_fact(tensor, inner), 0) < call.get(fact, 0)
    )


def arrangement(family: Family, call: Facts) -> dict[object, object]:
    """What is left of a layout without its numbers: the order, and what is broadcast."""
    found: dict[object, object] = {}
    for tensor in family.all(Input):
        facts = [it for dim in tensor.dims if (it := _fact(tensor, dim)) in call]
        for fact in facts:
            found[fact] = call[fact] == 0
        for a, b in itertools.combinations(facts, 2):
            found[a, b] = call[a] < call[b]
    return found


def memory_keys(
    family: Family, calls: Sequence[Facts], sizes: Sizes
) -> dict[tuple[str, ...], Any]:
    """The fewest keys that describe how the tensors of all these calls lie."""
    seen = _suiting_all(family, calls, sizes)
    given = [
        it
        for it in family.all(Input)
        if any(f"{it.name}_aligned" in call for call in calls)
    ]
    chosen, keys = {}, dict[tuple[str, ...], Any]()
    for tensor in given:
        wanted = {
            dim: _best(family, tensor, dim, seen, calls, sizes)
            for dim in tensor.dims
            if _fact(tensor, dim) in seen
        }
        fits = {
            layout: _overrides(family, tensor, layout, wanted, seen, sizes)
            for layout in (CONTIGUOUS, *tensor.layouts, DYNAMIC)
        }
        chosen[tensor.name] = layout = min(fits, key=lambda it: len(fits[it]))
        keys |= {("strides", tensor.name, dim): it for dim, it in fits[layout].items()}
    for tensor in given:
        aligned = all(it.get(f"{tensor.name}_aligned", True) for it in calls)
        if tensor.aligned and not aligned:
            keys["align", tensor.name] = "any"

    named = {name: it for name, it in chosen.items() if it != CONTIGUOUS}
    for layout in set(named.values()):
        able = [it.name for it in given if layout in layouts.layout_names(it)]
        if named == dict.fromkeys(able, layout):
            return {("layout",): layout} | keys
    return {("layout", name): it for name, it in named.items()} | keys


def _best(
    family: Family,
    tensor: Input,
    dim: str,
    seen: Readings,
    calls: Sequence[Facts],
    sizes: Sizes,
) -> Stride:
    """The formula for a stride, or if the calls leave that in doubt, a divisor."""
    fact = _fact(tensor, dim)
    values = [call[fact] for call in calls if fact in call]
    formulas = [
        it
        for it in seen[fact]
        if isinstance(it, int) or family.axes.keys() >= set(it.sizes)
    ]
    # A size that was 1 in every call is no evidence of a product.
    large = {it for it in tensor.dims if _fact(tensor, it) in seen}
    likely = [it for it in formulas if isinstance(it, int) or large >= set(it.sizes)]
    if step := _padded(tensor, dim, seen, calls, sizes):
        divisor = math.gcd(WIDEST, step, *values)
        return MultipleOf(divisor) if divisor > 1 else None
    if len(likely) == 1:
        return likely[0]
    numbers = {it: it if isinstance(it, int) else it.n for it in likely}
    if likely and _leaves_no_gap(tensor, dim, calls):
        return min(likely, key=lambda it: (numbers[it], str(it)))
    divisor = math.gcd(WIDEST, *values, *numbers.values())
    return MultipleOf(divisor) if divisor > 1 and all(values) else None


def _leaves_no_gap(tensor: Input, dim: str, calls: Sequence[Facts]) -> bool:
    """Whether the stride is always the extent of another dimension."""
    return all(
        call[_fact(tensor, dim)]
        in [1, *(call.get(_fact(tensor, it), 0) * call[it] for it in tensor.dims)]
        for call in calls
        if _fact(tensor, dim) in call
    )


def _overrides(
    family: Family,
    tensor: Input,
    layout: str,
    wanted: Mapping[str, Stride],
    seen: Readings,
    sizes: Sizes,
) -> dict[str, object]:
    """The strides to set over a layout. One moves those outside it, so inner go first."""
    order = tensor.layouts.get(layout, tensor.shape).split()
    overrides: dict[str, object] = {}
    for dim in dict.fromkeys([*reversed(order), *tensor.dims]):
        stride = layouts.strides_of(family, tensor, layout, overrides, sizes)[dim]
        if dim in wanted and stride not in (wanted[dim], *seen[_fact(tensor, dim)]):
            overrides[dim] = _spelled(wanted[dim])
    return {dim: overrides[dim] for dim in tensor.dims if dim in overrides}


def _spelled(stride: Stride) -> object:
    if isinstance(stride, MultipleOf):
        return f"multiple of {stride.n}"
    if isinstance(stride, Product):
        return str(stride)
    return DYNAMIC if stride is None else stride or "broadcast"
