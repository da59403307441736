"""Integers that write down what is done with them."""

import operator
from collections.abc import Callable
from math import isfinite
from typing import Any

Method = Callable[..., Any]


class Untraceable(Exception):
    """What was done cannot be written down."""


class Trace:
    """One run of some code: the arithmetic that it did, and the conditions that steered it.

    `names` maps an expression to its variable. Traces that share it spell equal
    conditions alike.
    """

    def __init__(self, names: dict[str, str]) -> None:
        self.names = names
        self.steps: dict[str, str] = {}
        self.conditions: dict[str, None] = {}

    def number(self, value: Any, expression: str) -> "_Number":
        name = self.names.setdefault(expression, f"t{len(self.names)}")
        self.steps[name] = expression
        return (Traced if type(value) is int else _Number)(self, name, value)

    def spelled(self, number: Any) -> tuple[Any, str | None]:
        """A value, and its text if it is a finite number."""
        if isinstance(number, _Number):
            if number.trace is not self:
                raise Untraceable("a number was kept from an earlier call")
            return number.value, number.name
        plain = type(number) in (int, bool, float) and isfinite(number)
        return number, f"({number!r})" if plain else None

    def decided(self, outcome: bool, condition: str) -> bool:
        self.conditions[condition if outcome else f"not {condition}"] = None
        return outcome


def _arithmetic(
    function: Method, symbol: str, neutral: int | None = None
) -> tuple[Method, Method]:
    """An operator's method, and that of its right operand."""

    def applied(trace: Trace, left: Any, right: Any) -> Any:
        if type(left) is Traced and type(right) is int and right == neutral:
            return left
        (a, first), (b, second) = trace.spelled(left), trace.spelled(right)
        # Other powers are floats, such as a scale, which a launch takes only as they are.
        rare = symbol == "**" and (type(b) is not int or right < 0)
        if first is None or second is None or rare:
            return function(_pinned(left), _pinned(right))
        return trace.number(function(a, b), f"{first} {symbol} {second}")

    def reflected(self: "_Number", other: Any) -> Any:
        commutes = symbol in ("+", "*") and type(other) is int
        return applied(self.trace, *(self, other) if commutes else (other, self))

    return lambda self, other: applied(self.trace, self, other), reflected


def _comparison(function: Method, symbol: str) -> Method:
    def method(self: "_Number", other: Any) -> Any:
        value, text = self.trace.spelled(other)
        if text is None:
            return function(_pinned(self), other)
        outcome = function(self.value, value)
        return self.trace.decided(outcome, f"{self.name} {symbol} {text}")

    return method


def _pinned(number: Any) -> Any:
    """Its plain value, which becomes a condition."""
    if not isinstance(number, _Number):
        return number
    if type(number) is not Traced:
        raise Untraceable("equal floats can differ, as 0.0 and -0.0 do")
    number.trace.decided(True, f"{number.name} == ({number.value})")
    return number.value


class _Number:
    """It is an `int` or a `float` to `isinstance` alone, so nothing reads it unnoticed."""

    __slots__ = ("trace", "name", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    __add__, __radd__ = _arithmetic(operator.add, "+", 0)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-", 0)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*", 1)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//", 1)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    __pow__, __rpow__ = _arithmetic(operator.pow, "**")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "<<")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, ">>")
    __and__, __rand__ = _arithmetic(operator.and_, "&")
    __or__, __ror__ = _arithmetic(operator.or_, "|")

    __eq__ = _comparison(operator.eq, "==")
    __ne__ = _comparison(operator.ne, "!=")
    __lt__ = _comparison(operator.lt, "<")
    __le__ = _comparison(operator.le, "<=")
    __gt__ = _comparison(operator.gt, ">")
    __ge__ = _comparison(operator.ge, ">=")

    def __neg__(self) -> "_Number":
        return self.trace.number(-self.value, f"-{self.name}")

    def __bool__(self) -> bool:
        return self.trace.decided(bool(self.value), self.name)

    def __hash__(self) -> int:
        return hash(_pinned(self))

    def __repr__(self) -> str:
        return repr(_pinned(self))


class Traced(_Number):
    """An integer. A use that is not arithmetic makes that very value a condition."""

    __slots__ = ()

    def bit_length(self) -> _Number:
        return self.trace.number(self.value.bit_length(), f"{self.name}.bit_length()")

    def __index__(self) -> int:
        return _pinned(self)
