"""The types of values, and the type that Triton gives an operation on two of them.

A run-time value has a dtype's name. A Python number, which is all that `launch` has and
what a kernel calls constexpr, is `bool`, `int` or `float`, and mostly gives way to the other
operand. Where a type is not certain, a set holds those that it can be.
"""

import functools
import math
from enum import Enum

Types = frozenset[str]
Cases = frozenset[tuple[str, Types]]

POINTER, OTHER = "pointer", "other"  # the second is None, a string, a dtype or a tuple
BITS = {"int1": 1} | {f"{u}int{n}": n for u in ("", "u") for n in (8, 16, 32, 64)}
INTEGERS = frozenset(BITS)
INDICES = frozenset({"int32", "int64"})
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
NUMBERS = frozenset({"bool", "int", "float"})
WHOLE = INTEGERS | {"bool", "int"}
TRUTHS = frozenset({"bool", "int1"})
CONSTEXPR = NUMBERS | {OTHER}
RUN_TIME = INTEGERS | FLOATS | {POINTER}
ANY = CONSTEXPR | RUN_TIME


class Rule(Enum):
    """The ways in which operators promote."""

    PLAIN, BITWISE, DIVIDING, TRUE_DIVISION = range(4)
    STRICT = 4  # a Python number does not give way, as in a comparison


def only(*names: str) -> Types:
    return frozenset(names)


def is_signed(name: str) -> bool:
    return name.startswith("int") and name != "int1"


@functools.cache
def limits(types: Types) -> tuple[float, float]:
    """The least and the most that any of these types holds."""
    ends = [_limits(it) for it in types] or [(-math.inf, math.inf)]
    return min(it[0] for it in ends), max(it[1] for it in ends)


def fits(low: float, high: float, types: Types) -> bool:
    """Whether each of these types holds the whole range."""
    return all(_limits(it)[0] <= low and high <= _limits(it)[1] for it in types)


@functools.cache
def _limits(name: str) -> tuple[float, float]:
    if name in TRUTHS:
        return 0, 1
    if name not in BITS:
        return -math.inf, math.inf
    half = 1 << BITS[name] - 1
    return (-half, half - 1) if is_signed(name) else (0, 2 * half - 1)


def wrapped(value: int, name: str) -> int:
    low = int(_limits(name)[0])
    return (value - low) % (1 << BITS[name]) + low


def literal_types(name: str, low: float, high: float) -> Types:
    """What a Python number in this range becomes, once it is made a tensor."""
    if name == "int":
        spans = {
            "int32": low < 2**31 and high >= -(2**31),
            "uint32": low < 2**32 and high >= 2**31,
            "int64": low < -(2**31) or high >= 2**32,
            "uint64": high >= 2**63,
        }
        return frozenset(it for it, reached in spans.items() if reached)
    if name == "float":
        usual = 2**-126 <= abs(low) <= 3.4028234e38 or abs(low) in (0, math.inf)
        if low != high:
            return only("float32", "float64")
        return only("float32" if usual else "float64")
    return only("int1" if name == "bool" else name)


@functools.cache
def promotions(a: Cases, b: Cases, rule: Rule) -> dict[tuple[str, str], Types]:
    return {(x[0], y[0]): _promoted(*x, *y, rule) for x in a for y in b}


def _promoted(a: str, as_a: Types, b: str, as_b: Types, rule: Rule) -> Types:
    """`as_a` is what `a` becomes as a tensor, if it is a Python number."""
    if OTHER in (a, b) or POINTER in (a, b):
        return only(OTHER if OTHER in (a, b) else POINTER)
    if a in NUMBERS and b in NUMBERS:
        if "float" in (a, b) or rule is Rule.TRUE_DIVISION:
            return only("float")
        return only("bool" if rule is Rule.BITWISE and a == b == "bool" else "int")
    for number, tensor in ((a, b), (b, a)):
        if number in NUMBERS and rule is not Rule.STRICT:
            if _rank(number) <= _rank(tensor):
                return only(_common(tensor, tensor, rule))
    left, right = as_a if a in NUMBERS else [a], as_b if b in NUMBERS else [b]
    return frozenset(_common(x, y, rule) for x in left for y in right)


def _rank(name: str) -> int:
    return 0 if name in TRUTHS else 1 if name in WHOLE else 2


def _common(a: str, b: str, rule: Rule) -> str:
    divides = rule in (Rule.DIVIDING, Rule.TRUE_DIVISION)
    for wide in ("float64", "float32"):
        if wide in (a, b):
            return wide
    if "float16" in (a, b) or a == b == "bfloat16":
        return "float32" if divides else "float16" if "float16" in (a, b) else a
    if "bfloat16" in (a, b) or rule is Rule.TRUE_DIVISION:
        return "float32"
    return max(a, b, key=lambda it: (BITS[it], not is_signed(it)))
