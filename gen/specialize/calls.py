"""Folds calls of Triton's functions and Python's, given their folded arguments."""

import ast
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernfit.specialize.algebra import binary, operands, written
from kernfit.specialize.kinds import dtypes, language, operations, ranges, shapes
from kernfit.specialize.kinds.dtypes import NUMBERS, RUN_TIME, Rule, only
from kernfit.specialize.kinds.kind import Kind, either, of_value, ranged, stored
from kernfit.specialize.kinds.spelling import (
    bare,
    having,
    kind_of,
    plain,
    settled,
    steady,
    text_of,
    typed,
)
from kernfit.specialize.nodes import call, const, has_effect, is_const, value_of
from kernfit.templates._shared import arithmetic

PURE: dict[str, Callable[..., Any]] = {
    **{it.__name__: it for it in (abs, bool, float, int, max, min, pow, round)},
    "cdiv": arithmetic.cdiv,
    "next_power_of_2": arithmetic.next_power_of_2,
    "bit_length": arithmetic.bit_length,
    "itemsize": lambda dtype: arithmetic.itemsize(dtype.name),
}


def pure(function: str, args: list[ast.expr], in_kernel: bool) -> ast.expr:
    """A function of `PURE`."""
    if all(map(is_const, args)) and not (function == "cdiv" and not value_of(args[1])):
        return const(PURE[function](*map(value_of, args)))
    a, types = kind_of(args[0]), only("int")
    match function, args:
        case "min" | "max", [_, _]:
            return extreme(function, *args)
        case "cdiv", [_, _]:
            return cdiv(args[0], args[1], in_kernel)
        case "next_power_of_2" | "bit_length", [_] if a.whole and a.low >= 0:
            most = a.high if a.high == math.inf else PURE[function](a.high)
            kind = ranged(types, PURE[function](a.low), most)
        case "next_power_of_2" | "itemsize", _:
            kind = ranged(types, 1, 8 if function == "itemsize" else math.inf)
        case "bit_length", _:
            kind = ranged(types, 0)
        case "bool" | "int" | "float", _:
            kind, args = ranged(only(function)), [bare(it) or it for it in args]
        case _:
            python = all(kind_of(it).is_constexpr for it in args)
            args = [steady(it) for it in args]
            kind = Kind(types=NUMBERS) if python else Kind(True)
            if (
                python
                and function != "pow"
                and all(kind_of(it).types == types for it in args)
            ):
                kind = ranged(types)
    return settled(call(function, *args), kind)


def cdiv(left: ast.expr, right: ast.expr, in_kernel: bool) -> ast.expr:
    a, b = kind_of(left), kind_of(right)
    less = operations.arithmetic(ast.Sub(), b, of_value(1))
    padded = operations.arithmetic(ast.Add(), a, less)
    exact = operations.hold(padded.types, a, b) and a.low >= 0 and b.low >= 0
    exact = exact and dtypes.fits(0, a.high + b.high, padded.types)
    kind = operations.arithmetic(ast.FloorDiv(), padded, b)
    if exact and kind.value is ...:
        low = ranges.of_operation(ast.FloorDiv(), a, b)[0] or int(a.low > 0)
        high = a.high if a.high == math.inf else -(-a.high // max(1, b.low))
        kind = ranged(kind.types, low, high).shaped(kind.shape)
    if exact and ranges.divides(b, a):
        return binary(left, ast.FloorDiv(), right)
    if exact and not in_kernel and a.high <= b.low and is_const(right):
        return extreme("min", left, const(1))
    if isinstance(node := settled(ast.Tuple([left, right]), kind), ast.Tuple):
        left, right, kind = operands(left, ast.FloorDiv(), right, kind)
        if loose := kind.as_one:  # of the quotient, which may be one less
            span = ranged(only("int"), loose.low, loose.high + 1)
            kind = replace(kind, as_one=span)
        return having(call("tl.cdiv" if in_kernel else "cdiv", left, right), kind)
    return node


def extreme(function: str, left: ast.expr, right: ast.expr) -> ast.expr:
    """`min`, `max`, `tl.minimum` or `tl.maximum`."""
    a, b = kind_of(left), kind_of(right)
    python = a.is_constexpr and b.is_constexpr and not function.startswith("tl.")
    x, y = (a, b) if python else (stored(a), stored(b))
    kind = operations.extreme("max" in function, x, y)
    if operations.hold(kind.types, a, b):
        for kept, other, p, q in ((left, right, a, b), (right, left, b, a)):
            wins = p.low >= q.high if "max" in function else p.high <= q.low
            alike = p.types == q.types == {"int"} if python else p.is_run_time
            if wins and alike and not has_effect(other):
                if python or operations.absorbs(p, stored(q), Rule.STRICT):
                    return kept
    if not python:
        left, right = plain(left), plain(right)
        function = {"min": "tl.minimum", "max": "tl.maximum"}.get(function, function)
    return settled(call(function, left, right), kind)


def where(test: ast.expr, left: ast.expr, right: ast.expr) -> ast.expr:
    c, a, b = map(kind_of, (test, left, right))
    if a.is_constexpr and b.is_constexpr:
        a, b = stored(a), stored(b)
    types = operations.common_types(a, b, Rule.PLAIN)
    chosen = [a, b] if c.truth is None else [a if c.truth else b]
    kind = functools.reduce(either, chosen)
    if operations.hold(types, *chosen):
        kind = ranged(types, kind.low, kind.high, kind.multiple)
    elif types == {dtypes.POINTER}:
        kind = replace(kind, tensor=None)
    else:
        kind = replace(ranged(types), inputs=kind.inputs)
    if c.truth is not None:
        kept, other = (left, right) if c.truth else (right, left)
        own = kind_of(kept)
        if own.is_run_time and operations.absorbs(own, kind_of(other), Rule.PLAIN):
            if shapes.covers(own.shape, c.shape):
                if not has_effect(test) and not has_effect(other):
                    return kept
    scalars = [plain(it) for it in (left, right)]
    if all(map(is_const, scalars)) and len({stored(it).types for it in (a, b)}) == 1:
        left, right = scalars
    else:
        left, right = written(left, right, Rule.PLAIN)
    kind = kind.shaped(shapes.broadcast(c.shape, a.shape, b.shape))
    return settled(call("tl.where", plain(test), left, right), kind)


def cast(
    value: ast.expr, dtype: ast.expr, method: bool, **options: ast.expr
) -> ast.expr:
    """`value.to(dtype)`, or without `method` `tl.cast`."""
    own, kind = kind_of(value), language.element(dtype)
    if not options:
        named = own.dtype is not None and own.dtype == text_of(dtype)
        same = named or (len(own.types) == 1 and own.types == kind.types)
        if same and own.is_run_time and dtypes.POINTER not in own.types:
            return value
        if operations.survives(own, kind.types):
            kind = replace(own, types=kind.types, dtype=kind.dtype, text=None)
            kind = replace(kind, as_one=None, constexpr=None, is_wide=False)
            if own.value is not ...:
                kind = ranged(kind.types, own.low, own.high)
        elif own.value is not ... and len(kind.types) == 1:
            kind = _converted(own, *kind.types) or kind
    if kind.types == RUN_TIME:
        kind = replace(kind, inputs=own.inputs)
    if method and not own.is_constexpr and not own.as_one and bare(value) is None:
        node = ast.Call(ast.Attribute(value, "to", ast.Load()), [dtype], [])
        node.keywords = [ast.keyword(*it) for it in options.items()]
    else:
        node = call("tl.cast", plain(value), dtype, **options)
    return settled(node, kind.shaped(own.shape))


def _converted(own: Kind, dtype: str) -> Kind | None:
    value = own.value
    if not own.whole and not (own.as_tensor == {"float32"} and abs(value) <= 2**24):
        return None
    value = value if own.whole else operations.single(value)
    if dtype == "float32":
        return of_value(float(value), dtype) if abs(value) <= 2**24 else None
    if dtype == "int1":
        return of_value(bool(value), dtype)
    if dtype in dtypes.BITS and (own.whole or dtypes.fits(value, value, only(dtype))):
        return kind_of(typed(dtypes.wrapped(int(value), dtype), dtype))
    return None
