"""Makes the tensors of a case, and holds results against a family's reference."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernfit.config.variants import Assumptions
from kernfit.errors import UserError
from kernfit.family.loading import Source, run_file
from kernfit.harness.cases import Case, completed, evaluate, strides_for
from kernfit.spec import Flag, Input, Offsets, Scalar, Slots

MARGIN = 64  # elements around a tensor, so that a stray access meets no other one
LARGEST_POISONED = 2**28
EXACT = 1e-300  # the tolerance of integers


def offsets(edges: int, length: int) -> Tensor:
    """Sample `cu_seqlens`: uneven, with an empty sequence and uncovered rows at each end."""
    first, last = min(2, length), max(length - 3, min(2, length))
    cuts = (
        torch.linspace(0, 1, edges, device="cpu") ** 2 * (last - first)
    ).long() + first
    if edges > 3:
        cuts[1] = cuts[2]
    return cuts


def slots(count: int, rows: int) -> Tensor:
    """Sample slots: distinct rows in any order, with padding on either side of them."""
    chosen = torch.cat([torch.randperm(rows), torch.full([count], -1)])[:count]
    if count > 1:
        chosen[0] = -1
    if count > 2:
        chosen[count // 2] = rows
    return chosen


def _drawn(tensor: Input, values: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    """Contents for an input that the reference's `fill` leaves out."""
    shape = [values[dim] for dim in tensor.dims]
    if isinstance(tensor, Offsets):
        return offsets(shape[0], values[tensor.into])
    if isinstance(tensor, Slots):
        return slots(shape[0], values[tensor.into])
    return torch.randn(shape, dtype=dtype if dtype.is_complex else None)


@functools.cache
def reference_of(folder: Path) -> ModuleType:
    module = run_file(folder / "reference.py")
    if not hasattr(module, "reference"):
        raise UserError(f"{folder / 'reference.py'}: expected a function `reference`")
    return module


def poisoned(
    count: int, dtype: torch.dtype, device: torch.device | str, shift: int = 0
) -> Tensor:
    """`count` elements between margins, all NaN, or -1 for integers."""
    storage = torch.empty(count + 2 * MARGIN, dtype=dtype, device=device)
    if count <= LARGEST_POISONED and not storage.is_meta:
        storage.view(torch.uint8).fill_(255)
    return storage[MARGIN + shift : MARGIN + shift + count]


def make_arguments(
    source: Source, assumptions: Assumptions, case: Case, device: str, seed: int = 0
) -> dict[str, Any]:
    """Keyword arguments for the operation."""
    return arguments_for(source, make_inputs(source, assumptions, case, device, seed))


def make_inputs(
    source: Source, assumptions: Assumptions, case: Case, device: str, seed: int
) -> SimpleNamespace:
    """The case's values, and its inputs. What lies between their elements is NaN.

    They are drawn on the CPU, so that a check has the same numbers on every device.
    """
    family, module = source.spec, reference_of(source.folder)
    values = completed(family, case.values)
    known = SimpleNamespace(**values)
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        holds_data = device != "meta"
        filled = module.fill(known) if holds_data and hasattr(module, "fill") else {}
        if holds_data and case.hard:
            filled |= module.HARD_SAMPLES[case.hard](known)
        for tensor in family.all(Input):
            vars(known)[tensor.name] = None
            if tensor.when and not values[tensor.when]:
                continue
            shape = [values[dim] for dim in tensor.dims]
            strides = strides_for(tensor, values, assumptions, case.style)
            aligned = assumptions.get(f"{tensor.name}_aligned", case.style == "dense")
            extent = 1 + sum(
                max(n - 1, 0) * it for n, it in zip(shape, strides, strict=True)
            )
            dtype = getattr(torch, values.get(tensor.dtype, tensor.dtype))
            view = poisoned(extent, dtype, device, not aligned).as_strided(
                shape, strides
            )
            if holds_data:
                content = filled.get(tensor.name)
                if content is None:
                    content = _drawn(tensor, values, dtype)
                once = tuple(slice(None if it else 1) for it in strides)
                view[once] = content[once].to(view.device, dtype)
            vars(known)[tensor.name] = view
    return known


def arguments_for(source: Source, known: SimpleNamespace) -> dict[str, Any]:
    family, module = source.spec, reference_of(source.folder)
    if hasattr(module, "arguments"):
        return dict(module.arguments(known))
    implied = {it.when for it in family.all(Input)}
    passed = (it.name for kind in (Input, Scalar, Flag) for it in family.all(kind))  # type: ignore[attr-defined]
    return {name: getattr(known, name) for name in passed if name not in implied}


def mapped(function: Any, value: Any) -> Any:
    """`value` with a function applied to each tensor in it."""
    if isinstance(value, dict):
        return {key: mapped(function, it) for key, it in value.items()}
    if isinstance(value, tuple | list):
        return tuple(mapped(function, it) for it in value)
    return function(value) if isinstance(value, Tensor) else value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, dict):
        for key, it in value.items():
            yield from leaves(it, key)
    elif isinstance(value, tuple | list):
        for index, it in enumerate(value):
            yield from leaves(it, f"{path}[{index}]")
    elif isinstance(value, Tensor):
        yield path, value
    elif hasattr(value, "tensors"):
        yield from leaves(value.tensors, f"{path}.tensors")


def widened(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() and not tensor.is_complex():
        return tensor
    return tensor.detach().to(
        torch.complex128 if tensor.is_complex() else torch.float64
    )


def relative_error(result: Tensor, truth: Tensor) -> float:
    """In the 2-norm. Infinite for a wrong shape or a value that is not finite."""
    if result.shape != truth.shape:
        return math.inf
    truth = truth if truth.is_complex() else truth.double()
    difference = (widened(result) - truth.detach()).norm().item()
    error = difference and difference / max(truth.norm().item(), 1e-300)
    return error if math.isfinite(error) else math.inf


def tolerance(source: Source, case: Case, *dtypes: torch.dtype) -> float:
    """The figure of the least exact of these dtypes."""
    family = source.spec
    values = completed(family, case.values)
    inexact = [it for it in dtypes if it.is_floating_point or it.is_complex]
    names = [str(it.to_real()).removeprefix("torch.") for it in inexact]
    relaxed = [it for test, it in family.relaxed.items() if evaluate(test, values)]
    return max([*(family.tolerance[it] for it in names), *relaxed], default=EXACT)
