"""Loads, stores and atomics: the calls that order matters for."""

import ast
from dataclasses import replace

from kernfit.specialize.algebra import lean
from kernfit.specialize.kinds import shapes
from kernfit.specialize.kinds.dtypes import RUN_TIME
from kernfit.specialize.kinds.kind import ranged
from kernfit.specialize.kinds.spelling import having, kind_of, plain
from kernfit.specialize.nodes import (
    TemplateFault,
    call,
    effective,
    has_effect,
    value_of,
)


def is_transfer(function: str) -> bool:
    return function in ("load", "store") or function.startswith("atomic_")


def transfer(
    function: str, args: list[ast.expr], options: dict[str, ast.expr]
) -> ast.expr:
    """`tl.load`, `tl.store` or an atomic, without a mask that lets all through."""
    args = [lean(args[0]), *args[1:]]
    pointer = kind_of(args[0])
    if function != "load" and pointer.inputs:
        raise TemplateFault(
            f"{min(pointer.inputs)} is an Input, which kernels only read; "
            "declare it as a State to change it in place"
        )
    options = {key: it for key, it in options.items() if value_of(it) is not None}
    if "mask" in options:
        options["mask"] = lean(options["mask"], pointer.shape)
    guards = [options[it] for it in ("mask", "other") if it in options]
    if "mask" in options and kind_of(options["mask"]).truth:
        covered = all(shapes.covers(pointer.shape, kind_of(it).shape) for it in guards)
        if covered and not any(map(has_effect, guards)):
            options = {k: it for k, it in options.items() if k not in ("mask", "other")}
    shape = shapes.broadcast(*(kind_of(it).shape for it in [*args, *options.values()]))
    node = call(
        f"tl.{function}",
        *map(plain, args),
        **{k: plain(it) for k, it in options.items()},
    )
    kind = replace(ranged(pointer.holds & RUN_TIME), dtype=pointer.dtype).shaped(shape)
    is_plain_read = function == "load" and "volatile" not in options
    return having(node if is_plain_read else effective(node), kind)
