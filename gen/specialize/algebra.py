"""Builds arithmetic and logic in the simplest form that has the same type and shape."""

import ast
import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from kernfit.specialize.kinds import dtypes, operations, ranges, shapes
from kernfit.specialize.kinds.dtypes import TRUTHS, Rule, only
from kernfit.specialize.kinds.kind import Kind, either, general, ranged, stored
from kernfit.specialize.kinds.operations import OPERATORS, absorbs, rule_of
from kernfit.specialize.kinds.spelling import (
    beside,
    having,
    kind_of,
    settled,
    stands_for,
    steady,
    typed,
)
from kernfit.specialize.nodes import call, const, has_effect, integer, is_const, same


def factors(node: ast.expr) -> tuple[list[ast.expr], int]:
    """A product's variable factors, and its whole number."""
    if (n := integer(node)) is not None:
        return [], n
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        (left, a), (right, b) = factors(node.left), factors(node.right)
        return left + right, a * b
    return [node], 1


def product(nodes: Iterable[ast.expr]) -> ast.expr:
    """Of Python integers or of an offset's factors, where the order changes nothing."""
    parts = [factors(it) for it in nodes]
    n = functools.reduce(lambda a, it: a * it[1], parts, 1)
    return chain([it for variables, _ in parts for it in variables], n)


def chain(variables: list[ast.expr], n: int) -> ast.expr:
    """Multiplied from the left, so that a 64-bit first factor widens the rest."""
    if n == 0 or not variables:
        return const(n)

    def times(a: ast.expr, b: ast.expr) -> ast.expr:
        kind = operations.arithmetic(ast.Mult(), kind_of(a), kind_of(b))
        return having(ast.BinOp(a, ast.Mult(), b), kind)

    return functools.reduce(times, variables + [const(n)] * (n != 1))


def binary(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr:
    if is_const(left) and is_const(right):
        try:
            return const(OPERATORS[type(op)](left.value, right.value))
        except ZeroDivisionError:
            pass  # a call that gets here raises, as the generic variant's does
    kind = operations.arithmetic(op, kind_of(left), kind_of(right))
    if is_const(node := settled(ast.BinOp(left, op, right), kind)):
        return node
    if not isinstance(node, ast.BinOp):
        return node
    for rewrite in (_identity, _regrouped, _subtracted, _zeros):
        if (simpler := rewrite(left, op, right)) is not None:
            return simpler
    left, right, kind = operands(left, op, right, kind)
    return having(ast.BinOp(left, op, right), kind)


def _identity(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr | None:
    """The operand that the other one leaves as it is."""
    for kept, other in ((left, right), (right, left)):
        a, b, first = kind_of(kept), kind_of(other), kept is left
        whole = b.whole and (a.whole or a.types == {dtypes.POINTER})  # -0.0 + 0 is 0.0
        match op:
            case ast.Add() | ast.BitOr() | ast.BitXor():
                idle = whole and b.value == 0
            case ast.Sub() | ast.LShift() | ast.RShift():
                idle = first and whole and b.value == 0
            case ast.Mult():
                idle = b.value == 1
            case ast.Div() | ast.FloorDiv():
                idle = first and b.value == 1 and (whole or isinstance(op, ast.Div))
            case ast.Mod():
                idle = first and ranges.is_below(a, b)
            case ast.BitAnd():
                idle = a.types <= TRUTHS and b.value is True
            case _:
                idle = False
        if idle and absorbs(a, b, rule_of(op)) and not has_effect(other):
            return kept
    return None


def _regrouped(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr | None:
    """Gathers the numbers of a product of Python integers, which cannot overflow."""
    (a, m), (b, n) = factors(left), factors(right)
    if any(kind_of(it).types != {"int"} or has_effect(it) for it in a + b):
        return None
    if isinstance(op, ast.Mult) and (m != 1 or not b):
        return product([left, right])
    if isinstance(op, ast.FloorDiv) and not b and n and m % n == 0:
        return chain(a, m // n)
    return None


def _subtracted(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr | None:
    """`a - b` for `a + (0 - b)`, where `b` is an integer that cannot be negative."""
    match op, right:
        case ast.Add(), ast.BinOp(zero, ast.Sub(), taken) if integer(zero) == 0:
            a, b = kind_of(left), kind_of(taken)
            signed = a.types | b.types <= {"int", "int32", "int64"}
            if signed and b.low >= 0 and b.types == kind_of(right).types:
                return binary(left, ast.Sub(), taken)
    return None


def _zeros(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr | None:
    """For `x * 0` and `x % 1`, where only the shape or the type of `x` is left."""
    a, b = kind_of(left), kind_of(right)
    vanishes = {ast.Mult: 0, ast.Mod: 1}.get(
        type(op)
    ) == b.value and b.value is not None
    if vanishes and b.whole and a.types <= {"int32", "int64"} and not a.as_one:
        if absorbs(a, b, rule_of(op)) and not has_effect(right):
            zeros = ranged(a.types, 0, 0).shaped(a.shape)
            return having(call("tl.zeros_like", left), zeros)
    return None


def operands(
    left: ast.expr, op: ast.operator | ast.cmpop, right: ast.expr, kind: Kind
) -> tuple[ast.expr, ast.expr, Kind]:
    """As they are best written, and the result's kind with its `as_one`.

    Triton compiles an integer argument of 1 as a constexpr, whose arithmetic is Python's.
    Where that would show, the operand is made a run-time value again.
    """
    left, right = written(left, right, rule_of(op))
    a, b = kind_of(left), kind_of(right)
    x, y = (it if it.is_constexpr else it.as_one for it in (a, b))
    if (a.as_one or b.as_one) and x and y:
        if isinstance(op, ast.cmpop):
            loose = operations.comparison(op, x, y)
        else:
            loose = operations.arithmetic(op, x, y)
        rounds = isinstance(op, ast.FloorDiv | ast.Mod) and min(x.low, y.low) < 0
        narrow = loose.as_tensor <= kind.types & {"int1", "int32"}
        overflows = not narrow or isinstance(op, ast.LShift)
        if x.whole and y.whole and loose.whole and not (rounds or overflows):
            return left, right, replace(kind, as_one=loose)
        return (steady(left), right, kind) if a.as_one else (left, steady(right), kind)
    return left, right, kind


def written(left: ast.expr, right: ast.expr, rule: Rule) -> tuple[ast.expr, ast.expr]:
    """Two values that are promoted to one type."""

    def one(node: ast.expr, other: Kind) -> ast.expr:
        kind = kind_of(node := beside(node, other, rule))
        if kind.as_one and not other.is_constexpr:
            alike = stands_for(kind.as_one, stored(kind.as_one), other, rule)
            return node if alike else steady(node)
        return node

    right = one(right, kind_of(left))
    return one(left, kind_of(right)), right


def unary(op: ast.unaryop, operand: ast.expr) -> ast.expr:
    if is_const(operand):
        return const(OPERATORS[type(op)](operand.value))
    inner = kind_of(operand)
    kind = operations.negation(op, inner)
    if inner.as_one and (inner.as_one.types == {"int"} or isinstance(op, ast.Not)):
        kind = replace(kind, as_one=operations.negation(op, inner.as_one))
    else:
        operand = steady(operand)
    return settled(ast.UnaryOp(op, operand), kind)


def compare(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    a, b, test = kind_of(left), kind_of(right), OPERATORS.get(type(op))
    if test and is_const(left) and is_const(right):
        return const(test(left.value, right.value))
    undecided = ranged(only("bool"))
    if isinstance(op, ast.In | ast.NotIn):
        values = [a.value, *(it.value for it in b.parts or [Kind()])]
        if ... not in values:
            undecided = kind_of(const((a.value in values[1:]) == (type(op) is ast.In)))
        return settled(ast.Compare(left, [op], [right]), undecided)
    if test and (b.value is None or isinstance(op, ast.Is | ast.IsNot)):
        number = not a.types & {dtypes.OTHER, dtypes.POINTER}
        if b.value is None and (number or a.shape or a.parts is not None):
            undecided = kind_of(const(test(..., None)))
        return settled(ast.Compare(left, [op], [right]), undecided)
    (xs, m), (ys, n) = factors(left), factors(right)
    if xs and (ys or n == 0) and (common := math.gcd(m, n)) > 1:
        if all(kind_of(it).types == {"int"} for it in xs + ys):  # cannot overflow
            return compare(chain(xs, m // common), op, chain(ys, n // common))
    left, right, kind = operands(left, op, right, operations.comparison(op, a, b))
    return settled(ast.Compare(left, [op], [right]), kind)


def thinned(node: ast.expr, dropped: list[ast.expr]) -> ast.expr:
    """The same once it is broadcast, with scalars for the tiles that are one number."""
    kind = kind_of(node)
    if not kind.tile or has_effect(node):
        return node
    if kind.whole and kind.value is not ... and len(kind.types) == 1:
        dropped.append(node)
        return typed(kind.value, *kind.types)
    if isinstance(node, ast.BinOp):
        left, right = thinned(node.left, dropped), thinned(node.right, dropped)
        if left is not node.left or right is not node.right:
            return binary(left, node.op, right)
    return node


def lean(node: ast.expr, shape: shapes.Shape = ()) -> ast.expr:
    """Thinned, if that leaves its shape as it is, or beside `shape` does not matter."""
    dropped: list[ast.expr] = []
    thin = thinned(node, dropped)
    whole = shapes.broadcast(shape, kind_of(thin).shape)
    covered = all(shapes.covers(whole, kind_of(it).shape) for it in dropped)
    return thin if covered else node


def conjunction(masks: Iterable[ast.expr]) -> ast.expr:
    result: ast.expr = const(True)
    for index, mask in enumerate(masks):
        result = binary(result, ast.BitAnd(), mask) if index else mask
    return result


def logic(op: ast.boolop, operands: Iterable[ast.expr]) -> ast.expr:
    """`and` or `or`. A constexpr that decides ends it; run-time values are all combined."""
    deciding = isinstance(op, ast.Or)
    kept: list[ast.expr] = []
    for operand in operands:
        if kept and _is_python(kept[-1], not deciding):
            kept.pop()
        kept.append(operand)
        if _is_python(operand, deciding):
            break
    *before, last = kept
    tensors = all(kind_of(it).is_run_time for it in before)
    truths = all(kind_of(it).types <= TRUTHS for it in kept)
    if before and (tensors or truths):
        if _is_python(last, not deciding):
            kept.pop()
        elif _is_python(last, deciding) and not any(map(has_effect, before)):
            return last
    for it in list(kept):
        if _adds_nothing(it, [each for each in kept if each is not it], deciding):
            kept.remove(it)
    if all(kind_of(it).types == {"bool"} and not has_effect(it) for it in kept):
        kept = _distinct(op, kept)
    if len(kept) == 1:
        return kept[0]
    if any(kind_of(it).tile or has_effect(it) for it in kept):
        kept = [steady(it) for it in kept]
    return settled(ast.BoolOp(op, kept), _combined(list(map(kind_of, kept)), deciding))


def _distinct(op: ast.boolop, tests: list[ast.expr]) -> list[ast.expr]:
    """Python's truths in one row, each once."""
    found: list[ast.expr] = []
    for test in tests:
        nested = isinstance(test, ast.BoolOp) and type(test.op) is type(op)
        for it in vars(test)["values"] if nested else [test]:
            if kind_of(it).types != {"bool"}:
                return tests
            found += [it] * (not any(same(it, other) for other in found))
    return found


def _is_python(node: ast.expr, truth: bool) -> bool:
    kind = kind_of(node)
    return kind.is_constexpr and kind.truth is truth and not has_effect(node)


def _adds_nothing(node: ast.expr, others: list[ast.expr], deciding: bool) -> bool:
    kind = kind_of(node)
    if kind.types != {"int1"} or kind.truth is not (not deciding) or has_effect(node):
        return False
    kinds = map(kind_of, others)
    return any(
        it.types == {"int1"} and shapes.covers(it.shape, kind.shape) for it in kinds
    )


def _combined(kinds: list[Kind], deciding: bool) -> Kind:
    truths = [it.truth for it in kinds]
    if all(it.is_constexpr for it in kinds) and not all(
        it.types <= TRUTHS for it in kinds
    ):
        *earlier, last = kinds  # None decides no `or`
        earlier = [_given(it) if deciding else it for it in earlier]
        return functools.reduce(either, [*earlier, last])
    if not all(it.types <= TRUTHS for it in kinds):
        return general(Kind(True, types=frozenset().union(*(it.types for it in kinds))))
    known = deciding if deciding in truths else None if None in truths else not deciding
    types = frozenset().union(*(it.types for it in kinds))
    kind = ranged(types) if known is None else ranged(types, int(known), int(known))
    if any(it.as_one for it in kinds):
        kind = replace(kind, as_one=ranged(only("bool")))
    shape = shapes.broadcast(*(it.shape for it in kinds))
    return kind.shaped(shape if shape == () or types == {"int1"} else None)


def _given(kind: Kind) -> Kind:
    numbers = kind.types - {dtypes.OTHER}
    return (
        ranged(numbers, kind.low, kind.high) if kind.is_optional and numbers else kind
    )
