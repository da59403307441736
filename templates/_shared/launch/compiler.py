"""Compiles one launch of a plan."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..private_triton import (
    compile_for,
    current_target,
    is_gluon,
    mangle_type,
    parameters,
)
from ..signature import MAX_OFFSET
from ..tracing.integers import Traced
from .limits import exceeded
from .plan import Buffer, DoesNotFit, Launch
from .races import overwrites_an_operand

NO_CLUSTER = "Triton cannot compile it for a cluster"
NO_GLUON = "Triton cannot compile its Gluon"
_SIMPLE = frozenset([Buffer, int, Traced, float, bool, type(None)])
# By `id`, as a kernel is slow to hash. Each is held, so that its `id` stays its own,
# which `identity` counts on too.
_PARAMETERS: dict[int, tuple[list[tuple[bool, bool, bool]], Any]] = {}


def fitted(launch: Launch, build: Callable[..., Any], shared_memory: int) -> Any:
    """Compile with the deepest pipeline, up to the one asked for, that fits and is
    free of races."""
    for stages in range(launch.options.get("num_stages", 3), 0, -1):
        try:
            compiled = build(**launch.options | {"num_stages": stages})
        except Exception as problem:
            if is_gluon(launch.kernel):  # which is experimental, as is its assembly
                raise DoesNotFit(NO_GLUON) from problem
            if launch.options.get("num_ctas", 1) > 1 and isinstance(
                problem, RuntimeError
            ):
                raise DoesNotFit(NO_CLUSTER) from problem
            raise
        excess = exceeded(compiled, shared_memory)
        if not excess and not overwrites_an_operand(compiled.asm.get("ttgir", "")):
            return compiled
    raise DoesNotFit(excess or f"{compiled.name} has a race in its pipeline")


def specialization(launch: Launch) -> tuple[tuple[Any, ...], ...]:
    """For each argument, its type and a number that divides it, or its constant value.

    Triton itself notes only multiples of 16. A launch with `fine_grain` has those of
    8 and 4 noted too, which keeps the loads of a row of 3000 elements wide. A third
    part marks a `narrow` buffer.
    """
    least = 4 if launch.fine_grain else 16
    found: list[tuple[Any, ...]] = []
    if (noted := _PARAMETERS.get(id(launch.kernel))) is None:
        noted = _PARAMETERS[id(launch.kernel)] = (
            parameters(launch.kernel),
            launch.kernel,
        )
    for (constexpr, ones, multiples), arg in zip(noted[0], launch.args, strict=True):
        if constexpr or arg is None:
            found.append(("constexpr", arg))
        elif type(arg) is int or type(arg) is Traced:
            if ones and arg == 1:
                found.append(("constexpr", 1))
            else:
                kind = "i32" if 0 <= arg <= MAX_OFFSET else mangle_type(int(arg))
                divisor = least if multiples and not arg % least else 1
                while 1 < divisor < 16 and not arg % (2 * divisor):
                    divisor *= 2
                found.append((kind, divisor))
        elif type(arg) is Buffer:
            found.append(
                _pointer(arg.dtype, multiples and arg.aligned, multiples and arg.narrow)
            )
        else:
            found.append((mangle_type(arg), 1))
    return tuple(found)


@functools.cache
def _pointer(dtype: torch.dtype, aligned: bool, narrow: bool) -> tuple[Any, ...]:
    return mangle_type(Buffer(0, dtype)), 16 if aligned else 1, *[True] * narrow


def identity(launch: Launch) -> Hashable:
    """Equal for two launches only if one compilation serves both."""
    found = id(launch.kernel), *launch.options.items(), specialization(launch)
    if _SIMPLE.issuperset(map(type, launch.args)):
        return found
    # Triton may look into others, such as a tuple, so each value counts.
    return found, *(it for it in launch.args if type(it) not in _SIMPLE)


def compile_here(launch: Launch, device: int, **options: Any) -> Any:
    """For the current device, which is `device`."""
    narrow = any(isinstance(it, Buffer) and it.narrow for it in launch.args)
    arguments = specialization(launch) if launch.fine_grain or narrow else ()
    if narrow or any(
        kind != "constexpr" and value in (4, 8) for kind, value in arguments
    ):
        return _compile_finely(device, launch.kernel, arguments, **options)
    return launch.kernel.warmup(*launch.args, grid=(1,), **options)


@functools.cache
def _compile_finely(device: int, kernel: Any, arguments: Any, **options: Any) -> Any:
    return compile_for(current_target(), kernel, arguments, **options)
