"""Compiles one launch of a plan."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from ..private_triton import compile_for, current_target, mangle_type, parameters
from .plan import Buffer, DoesNotFit, Launch
from .races import overwrites_an_operand


def fitted(launch: Launch, build: Callable[..., Any], shared_memory: int) -> Any:
    """Compile with the deepest pipeline, up to the one asked for, that fits and is
    free of races."""
    for stages in range(launch.options.get("num_stages", 3), 0, -1):
        try:
            compiled = build(**launch.options | {"num_stages": stages})
        except RuntimeError as problem:
            if launch.options.get("num_ctas", 1) > 1:
                raise DoesNotFit("Triton cannot compile it for a cluster") from problem
            raise
        if compiled.metadata.shared <= shared_memory and not overwrites_an_operand(
            compiled.asm.get("ttgir", "")
        ):
            return compiled
    raise DoesNotFit(
        f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory; "
        f"the card has {shared_memory}"
    )


def specialization(launch: Launch) -> tuple[tuple[Any, ...], ...]:
    """For each argument, its type and a number that divides it, or its constant value.

    Triton itself notes only multiples of 16. A launch with `fine_grain` has those of
    8 and 4 noted too, which keeps the loads of a row of 3000 elements wide. A third
    part marks a `narrow` buffer.
    """
    grains = (16, 8, 4) if launch.fine_grain else (16,)
    found: list[tuple[Any, ...]] = []
    for (constexpr, ones, multiples), arg in zip(
        parameters(launch.kernel), launch.args, strict=True
    ):
        if constexpr or arg is None or (ones and type(arg) is int and arg == 1):
            found.append(("constexpr", arg))
        elif not multiples:
            found.append((mangle_type(arg), 1))
        elif isinstance(arg, Buffer):
            found.append((mangle_type(arg), 16 if arg.aligned else 1))
        else:
            whole = [it for it in grains if type(arg) is int and arg % it == 0]
            found.append((mangle_type(arg), max(whole, default=1)))
        if multiples and isinstance(arg, Buffer) and arg.narrow:
            found[-1] += (True,)
    return tuple(found)


def identity(launch: Launch) -> Hashable:
    """Equal for two launches that one compilation serves."""
    return id(launch.kernel), *launch.options.items(), specialization(launch)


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
