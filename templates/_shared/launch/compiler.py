"""Compiles one launch of a plan."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from .plan import Buffer, DoesNotFit, Launch
from .races import overwrites_an_operand


def fitted(launch: Launch, build: Callable[..., Any], shared_memory: int) -> Any:
    """Compile with the deepest pipeline, up to the one asked for, that fits and is
    free of races."""
    for stages in range(launch.options.get("num_stages", 3), 0, -1):
        compiled = build(**launch.options | {"num_stages": stages})
        if compiled.metadata.shared <= shared_memory and not overwrites_an_operand(
            compiled.asm.get("ttgir", "")
        ):
            return compiled
    raise DoesNotFit(
        f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory; "
        f"the card has {shared_memory}"
    )


def specialization(launch: Launch) -> tuple[tuple[str, Any], ...]:
    """For each argument, its type and a number that divides it, or its constant value.

    Triton itself notes only multiples of 16. A launch with `fine_grain` has those of
    8 and 4 noted too, which keeps the loads of a row of 3000 elements wide.
    """
    grains = (16, 8, 4) if launch.fine_grain else (16,)
    found = []
    for parameter, arg in zip(launch.kernel.params, launch.args, strict=True):
        is_one = type(arg) is int and arg == 1 and not parameter.do_not_specialize
        if parameter.is_constexpr or arg is None or is_one:
            found.append(("constexpr", arg))
        elif parameter.do_not_specialize or parameter.do_not_specialize_on_alignment:
            found.append((mangle_type(arg), 1))
        elif isinstance(arg, Buffer):
            found.append((mangle_type(arg), 16 if arg.aligned else 1))
        else:
            whole = [it for it in grains if type(arg) is int and arg % it == 0]
            found.append((mangle_type(arg), max(whole, default=1)))
    return tuple(found)


def identity(launch: Launch) -> Hashable:
    """Equal for two launches that one compilation serves."""
    return id(launch.kernel), *launch.options.items(), specialization(launch)


def compile_for(target: Any, kernel: Any, arguments: Any, **options: Any) -> Any:
    """`arguments` is a launch's specialization. The target need not be present."""
    signature, constants, attributes = {}, {}, {}
    for index, (name, (kind, value)) in enumerate(
        zip(kernel.arg_names, arguments, strict=True)
    ):
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = value
        elif value > 1:
            attributes[index,] = [["tt.divisibility", value]]
    return triton.compile(
        ASTSource(kernel, signature, constants, attributes), target, options
    )


def compile_here(launch: Launch, device: int, **options: Any) -> Any:
    """For the current device, which is `device`."""
    arguments = specialization(launch) if launch.fine_grain else ()
    if any(kind != "constexpr" and value in (4, 8) for kind, value in arguments):
        return _compile_finely(device, launch.kernel, arguments, **options)
    return launch.kernel.warmup(*launch.args, grid=(1,), **options)


@functools.cache
def _compile_finely(device: int, kernel: Any, arguments: Any, **options: Any) -> Any:
    target = triton.runtime.driver.active.get_current_target()
    return compile_for(target, kernel, arguments, **options)
