"""The numbers that an operation on whole numbers can give, if nothing overflows."""

import ast
import math
from collections import Counter

from kernfit.specialize.kinds.kind import Kind, Monomial

Range = tuple[float, float]
ANYTHING: Range = -math.inf, math.inf


def of_operation(op: ast.operator, a: Kind, b: Kind) -> Range:
    """Holds whether division rounds down, as Python's does, or to zero."""
    positive = a.low >= 0 and b.low >= 0
    truths = positive and a.high <= 1 and b.high <= 1
    match op:
        case ast.Add():
            return a.low + b.low, a.high + b.high
        case ast.Sub():
            return a.low - b.high, a.high - b.low
        case ast.Mult():
            ends = [x and y and x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(ends), max(ends)
        case ast.FloorDiv() if is_below(a, b):
            return 0, 0
        case ast.FloorDiv() if positive:
            return _floor(a.low, max(1, b.high)), _floor(a.high, max(1, b.low))
        case ast.Mod() if divides(b, a):
            return 0, 0
        case ast.Mod() if is_below(a, b):
            return a.low, a.high
        case ast.Mod() if positive and a.low == a.high and 1 <= b.low <= b.high <= 8:
            rests = [a.low % it for it in range(int(b.low), int(b.high) + 1)]
            return min(rests), max(rests)
        case ast.Mod() if positive:
            return 0, min(a.high, max(0, b.high - 1))
        case ast.BitAnd() if truths:
            return min(a.low, b.low), min(a.high, b.high)
        case ast.BitAnd() if a.low >= 0 or b.low >= 0:
            return 0, min(it.high for it in (a, b) if it.low >= 0)
        case ast.BitOr() if truths:
            return max(a.low, b.low), max(a.high, b.high)
        case ast.LShift() if positive and b.high < 32:
            return a.low * 2**b.low, a.high * 2**b.high
        case ast.Pow() if a.low >= 1 and b.low >= 0:
            return 1, a.high**b.high if b.high < 64 and a.high < 2**16 else math.inf
    return ANYTHING


def _floor(a: float, b: float) -> float:
    return a if a == math.inf else 0 if b == math.inf else a // b


def multiple(op: ast.operator, a: Kind, b: Kind) -> int:
    match op:
        case ast.Add() | ast.Sub():
            return math.gcd(a.multiple, b.multiple)
        case ast.Mult():
            return a.multiple * b.multiple
        case ast.FloorDiv() if divides(b, a):
            return a.multiple // abs(b.value)
    return 1


def divides(a: Kind, b: Kind) -> bool:
    return (
        type(a.value) is int and a.value != 0 and b.whole and not b.multiple % a.value
    )


def is_below(a: Kind, b: Kind) -> bool:
    """Whether 0 <= a < b."""
    if not (a.whole and b.whole and a.low >= 0):
        return False
    return a.high < b.low or (a.below is not None and a.below == b.monomial)


def product(a: Monomial | None, b: Monomial | None) -> Monomial | None:
    return a and b and (a[0] * b[0], tuple(sorted(a[1] + b[1])))


def bound(op: ast.operator, a: Kind, b: Kind) -> Monomial | None:
    """What a quotient or a remainder is below: this follows a program's coordinates."""
    divisor = b.monomial
    if a.low < 0 or b.low < 0 or divisor is None or divisor[0] == 0:
        return None
    if isinstance(op, ast.Mod):
        return divisor
    if isinstance(op, ast.FloorDiv) and a.below and a.below[0] % divisor[0] == 0:
        have, taken = Counter(a.below[1]), Counter(divisor[1])
        if taken <= have:
            return a.below[0] // divisor[0], tuple(sorted((have - taken).elements()))
    return None


def of_comparison(op: ast.cmpop, a: Kind, b: Kind) -> Range:
    """Of its truth."""
    match op:
        case ast.Lt():
            return a.high < b.low or is_below(a, b), a.low < b.high
        case ast.Gt():
            return of_comparison(ast.Lt(), b, a)
        case ast.GtE() | ast.LtE():
            low, high = of_comparison(
                ast.Lt() if type(op) is ast.GtE else ast.Gt(), a, b
            )
            return not high, not low
        case ast.Eq():
            apart = a.high < b.low or b.high < a.low
            return a.low == a.high == b.low == b.high, not apart
        case ast.NotEq():
            low, high = of_comparison(ast.Eq(), a, b)
            return not high, not low
    return 0, 1
