"""The kind of an operator's result, as Python or Triton computes it."""

import ast
import math
import operator
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernfit.specialize.kinds import dtypes, ranges, shapes
from kernfit.specialize.kinds.dtypes import POINTER, Rule, Types, only
from kernfit.specialize.kinds.kind import UNKNOWN, Kind, of_value, promoted, ranged

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: lambda a, b: type(a) is type(b) and a == b,
    ast.IsNot: lambda a, b: type(a) is not type(b) or a != b,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: lambda it: -1 - operator.index(it),
}


def rule_of(op: ast.operator | ast.cmpop) -> Rule:
    match op:
        case ast.Div():
            return Rule.TRUE_DIVISION
        case ast.FloorDiv() | ast.Mod():
            return Rule.DIVIDING
        case ast.BitAnd() | ast.BitOr() | ast.BitXor():
            return Rule.BITWISE
    return Rule.STRICT if isinstance(op, ast.cmpop) else Rule.PLAIN


def promotions(a: Kind, b: Kind, rule: Rule) -> dict[tuple[str, str], Types]:
    """The result's type, for each pair of types that the operands can have."""
    return dtypes.promotions(a.cases, b.cases, rule)


def common_types(a: Kind, b: Kind, rule: Rule) -> Types:
    return frozenset().union(*promotions(a, b, rule).values())


def absorbs(a: Kind, b: Kind, rule: Rule) -> bool:
    """Whether the result of an operation certainly has the type and shape of `a`."""
    if not shapes.covers(a.shape, b.shape) or dtypes.OTHER in a.types:
        return False
    return all(it == {x} for (x, _), it in promotions(a, b, rule).items())


def hold(types: Types, *operands: Kind) -> bool:
    """Whether whole operands keep their values in their common type, one of these."""
    usual = types <= dtypes.INDICES  # then none is narrowed, whichever it is
    return types <= dtypes.WHOLE and all(
        usual and it.types <= dtypes.INDICES or survives(it, types) for it in operands
    )


def survives(kind: Kind, types: Types) -> bool:
    """Whether a cast to any of these types keeps a whole number."""
    whole = kind.whole and types <= dtypes.WHOLE
    return whole and dtypes.fits(kind.low, kind.high, types)


def arithmetic(op: ast.operator, a: Kind, b: Kind) -> Kind:
    shape = shapes.broadcast(a.shape, b.shape)
    for pointer in (a, b):
        if pointer.types == {POINTER}:
            return replace(pointer, tensor=None).shaped(shape)
    types = common_types(a, b, rule_of(op))
    if isinstance(op, ast.MatMult) or isinstance(op, ast.Pow) and b.low < 0:
        return UNKNOWN
    if hold(types, a, b):
        kind = _whole(op, a, b, types)
    elif types == {"float32"} and (value := _single(op, a.value, b.value)) is not None:
        kind = of_value(value, "float32")
    else:
        kind = ranged(types)
    if a.inputs or b.inputs:
        kind = replace(kind, inputs=a.inputs | b.inputs)
    return promoted(kind, a, b).shaped(shape)


def _whole(op: ast.operator, a: Kind, b: Kind, types: Types) -> Kind:
    exact = _exact(op, a.value, b.value, types)
    low, high = ranges.of_operation(op, a, b) if exact is None else (exact, exact)
    multiple = ranges.multiple(op, a, b)
    shrinks = isinstance(op, ast.FloorDiv | ast.Mod) and a.low >= 0 and b.low >= 0
    if shrinks and a.is_run_time or dtypes.fits(low, high, types):
        below = ranges.bound(op, a, b)
        high = min(high, below[0] - 1) if below and not below[1] else high
        equals = (
            ranges.product(a.monomial, b.monomial) if type(op) is ast.Mult else None
        )
        kind = ranged(types, low, max(low, high), multiple)
        return replace(kind, below=below, equals=equals) if below or equals else kind
    if exact is not None and len(types) == 1 and not types & dtypes.TRUTHS:
        (name,) = types
        return of_value(dtypes.wrapped(exact, name), name)
    # An overflow changes a number by a power of two.
    return ranged(types, multiple=1 if "int1" in types else multiple & -multiple)


def _exact(op: ast.operator, a: Any, b: Any, types: Types) -> int | None:
    if a is ... or b is ...:
        return None
    if isinstance(op, ast.FloorDiv | ast.Mod):
        if b in (0, -1) or (types & dtypes.NUMBERS and min(a, b) < 0):
            return None
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return int(quotient if isinstance(op, ast.FloorDiv) else a - quotient * b)
    if isinstance(op, ast.LShift | ast.RShift | ast.Pow):
        if not 0 <= b < min(dtypes.BITS.get(it, 64) for it in types):
            return None
    return int(OPERATORS[type(op)](a, b))


def single(value: float) -> float:
    """Rounded to fp32."""
    if abs(value) > 3.4028234e38:
        return math.copysign(math.inf, value)
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _single(op: ast.operator, a: Any, b: Any) -> float | None:
    """An fp32 result that is exact, so that no rounding or fusing can give another."""
    if a is ... or b is ... or type(op) not in (ast.Add, ast.Sub, ast.Mult, ast.Div):
        return None
    if not all(
        abs(it) <= 2**24 and single(it) == it and it * 256 % 1 == 0 for it in (a, b)
    ):
        return None
    if isinstance(op, ast.Div) and abs(math.frexp(b)[0]) != 0.5:
        return None  # a GPU's division is exact only by a power of two
    result = float(OPERATORS[type(op)](float(a), float(b)))
    return result if single(result) == result else None


def comparison(op: ast.cmpop, a: Kind, b: Kind) -> Kind:
    types = common_types(a, b, Rule.STRICT)
    truth = (
        {"bool"} if a.types & dtypes.CONSTEXPR and b.types & dtypes.CONSTEXPR else set()
    )
    truth |= set() if a.is_constexpr and b.is_constexpr else {"int1"}
    low, high = ranges.of_comparison(op, a, b) if hold(types, a, b) else (0, 1)
    kind = ranged(frozenset(truth), int(low), int(high))
    return kind.shaped(shapes.broadcast(a.shape, b.shape))


def negation(op: ast.unaryop, a: Kind) -> Kind:
    if isinstance(op, ast.Not) or isinstance(op, ast.Invert) and a.types == {"int1"}:
        types = frozenset(
            "bool" if it in dtypes.CONSTEXPR else "int1" for it in a.types
        )
        span = (0, 1) if a.truth is None else (int(not a.truth),) * 2
        return ranged(types, *span).shaped(a.shape)
    types = frozenset("int" if it == "bool" else it for it in a.types)
    low, high = (a.low, a.high) if isinstance(op, ast.UAdd) else (-a.high, -a.low)
    low, high = (low - 1, high - 1) if isinstance(op, ast.Invert) else (low, high)
    if a.whole and dtypes.fits(low, high, types):
        return ranged(types, low, high).shaped(a.shape)
    return replace(ranged(types), dtype=a.dtype).shaped(a.shape)


def extreme(largest: bool, a: Kind, b: Kind) -> Kind:
    """Of `tl.maximum` or `tl.minimum`, and on Python numbers of `max` or `min`."""
    if a.is_constexpr and b.is_constexpr:
        types = a.types | b.types
    else:
        a, b = (_widened(it) for it in (a, b))
        types = common_types(a, b, Rule.STRICT)
    pick = max if largest else min
    kind = ranged(types)
    if hold(types, a, b):
        multiple = math.gcd(a.multiple, b.multiple)
        kind = ranged(types, pick(a.low, b.low), pick(a.high, b.high), multiple)
    return promoted(kind, a, b).shaped(shapes.broadcast(a.shape, b.shape))


def _widened(kind: Kind) -> Kind:
    if "bfloat16" not in kind.types:
        return kind
    return replace(kind, types=kind.types - {"bfloat16"} | only("float32"))
