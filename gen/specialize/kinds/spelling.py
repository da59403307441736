"""How a value whose number is known may be written.

A fixed size is still a run-time integer: it overflows, divides towards zero, and takes part
in promotion. So it is written `tl.cast(8, tl.int32)`, and a bare `8` only where its context
proves that the same. Every folded node carries its kind.
"""

import ast
import copy
import functools
from dataclasses import replace
from typing import Any, TypeVar

from kernfit.specialize.kinds import dtypes
from kernfit.specialize.kinds.dtypes import Rule
from kernfit.specialize.kinds.kind import UNKNOWN, Kind, of_value, ranged, stored
from kernfit.specialize.kinds.operations import promotions, single
from kernfit.specialize.nodes import (
    ElementType,
    call,
    callee,
    const,
    has_effect,
    is_const,
    rebuilt,
)

Node = TypeVar("Node", bound=ast.expr)
_of_constant = functools.lru_cache(maxsize=None, typed=True)(of_value)


def kind_of(node: ast.expr) -> Kind:
    if isinstance(node, ast.Constant):
        value = node.value
        return of_value(value) if isinstance(value, float) else _of_constant(value)
    kind: Kind = vars(node).get("known", UNKNOWN)
    return kind


def having(node: Node, kind: Kind) -> Node:
    """A node that has just been built, with its kind."""
    vars(node)["known"] = kind
    return node


def seen_as(node: ast.expr, kind: Kind) -> ast.expr:
    return having(copy.copy(node), kind)


def typed(value: Any, dtype: str) -> ast.expr:
    """A run-time scalar."""
    node = call("tl.cast", const(value), const(ElementType(dtype)))
    return having(node, of_value(value, dtype))


def bare(node: ast.expr) -> ast.Constant | None:
    """The constant that a scalar equals, if leaving the node out loses no effect."""
    if is_const(node):
        return node
    kind = kind_of(node)
    if kind.value is ... or kind.tile or has_effect(node):
        return None
    return const(kind.value)


def settled(node: ast.expr, kind: Kind) -> ast.expr:
    """A node that has just been built, or the constant that it comes to."""
    number = bare(having(node, kind))
    if number is None or len(kind.types) != 1:
        return node
    (name,) = kind.types
    return number if kind.is_constexpr else typed(number.value, name)


def plain(node: ast.expr) -> ast.expr:
    """For where Triton makes a tensor of a number by itself."""
    number = _in_python(node)
    if number is not None and kind_of(number).as_tensor == kind_of(node).as_tensor:
        return number
    return node


def _in_python(node: ast.expr) -> ast.expr | None:
    """A constant, or arithmetic on constexprs, of the same value."""
    kind = kind_of(node)
    if isinstance(node, ast.BinOp) and kind.types == {"int32"} and _is_tame(node):
        python = ranged(dtypes.only("int"), kind.low, kind.high, kind.multiple)
        return having(rebuilt(node, lambda it: _in_python(it) or it), python)
    return bare(node)


def _is_tame(node: ast.expr) -> bool:
    """Whether it is arithmetic on constants, on which Python and Triton agree."""
    kind = kind_of(node)
    if kind.tile or not kind.whole or not 0 <= kind.low <= kind.high < 2**31 - 1:
        return False
    if kind.is_constexpr or isinstance(node, ast.BinOp):
        parts = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
        return all(map(_is_tame, parts))
    return kind.types == {"int32"} and bare(node) is not None


def beside(node: ast.expr, other: Kind, rule: Rule) -> ast.expr:
    """As an operand."""
    number = _in_python(node)
    if number is None or number is node:
        return node
    return number if stands_for(kind_of(number), kind_of(node), other, rule) else node


def stands_for(number: Kind, scalar: Kind, other: Kind, rule: Rule) -> bool:
    """Whether a Python number gives what a run-time scalar of its value does."""
    if not other.is_run_time or len(number.types) != 1:
        return False
    if other.types == {dtypes.POINTER}:
        return scalar.whole and "bool" not in number.types
    (weak,) = number.types
    for each in (Rule.STRICT, Rule.PLAIN) if rule is Rule.STRICT else (rule,):
        loose = promotions(number, other, each)
        for (_, theirs), types in promotions(scalar, other, each).items():
            if types != loose[weak, theirs]:
                return False
            if number.whole and not dtypes.fits(number.low, number.high, types):
                return False
            if weak == "float" and (scalar.types != {"float32"} or "float64" in types):
                return False
    return weak != "float" or number.as_tensor == {"float32"}


def firm(node: ast.expr) -> ast.expr | None:
    """The run-time value that Triton makes of this one, if it can be written."""
    kind = kind_of(node)
    if isinstance(node, ast.Tuple):
        parts = [firm(it) for it in node.elts]
        if None in parts:
            return None
        return having(ast.Tuple(list(filter(None, parts)), ast.Load()), stored(kind))
    if kind.as_one is None and not kind.types & dtypes.NUMBERS:
        return node if kind.parts is None or stored(kind) == kind else None
    if len(kind.as_tensor) == 1:
        dtype = const(ElementType(*kind.as_tensor))
        return having(call("tl.cast", node, dtype), stored(kind))
    if kind.is_run_time and kind.types <= {"int32", "int64", "float32"}:
        return having(ast.BinOp(node, ast.Add(), typed(0, "int32")), stored(kind))
    return None


def steady(node: ast.expr) -> ast.expr:
    """The same value, where Triton must not take an argument of 1 for a constexpr."""
    return (firm(node) or node) if kind_of(node).as_one else node


def argument(value: Any) -> ast.expr:
    """A fixed value of `launch`, as a kernel would have been passed it."""
    if isinstance(value, float):
        exact = value if single(value) == value else ...
        node = typed(value, "float32")
        return having(node, replace(kind_of(node), value=exact))
    if isinstance(value, bool):
        return typed(value, "int1")
    if isinstance(value, int):
        return typed(value, "int32" if -(2**31) <= value < 2**31 else "int64")
    return const(value)


def loosened(node: ast.expr) -> ast.expr | None:
    """A constexpr of the same value, if there is one."""
    kind = kind_of(node)
    if isinstance(node, ast.List | ast.Tuple):
        return rebuilt(node, lambda it: loosened(it) or it)
    if kind.is_constexpr or kind.tile:
        return node if kind.is_constexpr else None
    if is_const(number := plain(node)):
        return number
    if isinstance(node, ast.Name):
        return kind.constexpr
    if isinstance(node, ast.Call) and callee(node) == "tl.cast":
        inner = kind_of(node.args[0])
        return (
            node.args[0]
            if inner.is_constexpr and inner.as_tensor == kind.types
            else None
        )
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        parts = [it for it in ast.iter_child_nodes(node) if isinstance(it, ast.expr)]
        if all(map(loosened, parts)):
            types = frozenset({"int" if kind.whole else "float"})
            return having(
                rebuilt(node, lambda it: loosened(it) or it), Kind(types=types)
            )
    return None


def text_of(node: ast.expr) -> str | None:
    """Of a constexpr: the same for two that are equal, in whichever functions."""
    kind = kind_of(node)
    if kind.value is not ... or kind.text:
        return kind.text or repr(kind.value)
    if isinstance(node, ast.BinOp):
        left, right = text_of(node.left), text_of(node.right)
        return left and right and f"({left} {type(node.op).__name__} {right})"
    return None
