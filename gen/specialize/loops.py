"""What a `for` loop goes through."""

import ast
import functools
import math

from kernfit.specialize.kinds import operations
from kernfit.specialize.kinds.dtypes import Rule, only
from kernfit.specialize.kinds.kind import UNKNOWN, Kind, of_value, ranged, stored
from kernfit.specialize.kinds.spelling import kind_of, typed
from kernfit.specialize.nodes import callee, const, has_effect
from kernfit.specialize.scope import Scope

KEYWORDS = ("arg1", "arg2", "step")  # as Triton's ranges call their bounds


class Steps:
    """`kind` is the variable's, and `single` its value in a loop of exactly one trip."""

    def __init__(self, node: ast.expr, scope: Scope) -> None:
        self.node, self.kind = node, UNKNOWN
        self.is_empty = False
        self.single: ast.expr | None = None
        if not isinstance(node, ast.Call) or (bounds := _bounds(node)) is None:
            return
        start, stop, step = bounds
        types = only("int")
        if scope.in_kernel and callee(node) != "tl.static_range":
            types = functools.reduce(_common, map(stored, bounds)).types
        self.kind = ranged(types)
        if not operations.hold(types, *bounds) or step.low <= 0 <= step.high:
            return
        if step.low > 0:
            nearest, farthest = stop.low - start.high, stop.high - start.low
            low, high, stride = start.low, stop.high - 1, step.low
        else:
            nearest, farthest = start.low - stop.high, start.high - stop.low
            low, high, stride = stop.low + 1, start.high, -step.high
        if low < high:
            self.kind = ranged(
                types, low, high, math.gcd(start.multiple, step.multiple)
            )
        if has_effect(node):
            return
        self.is_empty = farthest <= 0
        if (
            0 < nearest
            and farthest <= stride
            and start.value is not ...
            and len(types) == 1
        ):
            first = int(start.value)
            self.single = const(first) if "int" in types else typed(first, *types)


def _common(a: Kind, b: Kind) -> Kind:
    return ranged(operations.common_types(a, b, Rule.STRICT))


def _bounds(node: ast.Call) -> tuple[Kind, Kind, Kind] | None:
    if callee(node) not in ("range", "tl.range", "tl.static_range"):
        return None
    given = dict(zip(KEYWORDS, node.args, strict=False))
    given |= {it.arg: it.value for it in node.keywords if it.arg in KEYWORDS}
    kinds = {key: kind_of(it) for key, it in given.items()}
    if "arg1" not in kinds or not all(it.whole for it in kinds.values()):
        return None
    start = kinds["arg1"] if "arg2" in kinds else of_value(0)
    return start, kinds.get("arg2", kinds["arg1"]), kinds.get("step", of_value(1))
