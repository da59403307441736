"""Builds arithmetic and logic in its simplest form."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from kernfit.specialize.nodes import const, integer, is_const, value_of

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
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: lambda it: (not it) if isinstance(it, bool) else ~it,
}


def factors(node: ast.expr) -> tuple[list[ast.expr], int]:
    """A product's variable factors, and its whole number."""
    if (n := integer(node)) is not None:
        return [], n
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        (left, a), (right, b) = factors(node.left), factors(node.right)
        return left + right, a * b
    return [node], 1


def product(nodes: Iterable[ast.expr]) -> ast.expr:
    """Multiplied from the left, so that a 64-bit first factor widens the rest."""
    variables, n = [], 1
    for more, m in map(factors, nodes):
        variables += more
        n *= m
    if n == 0 or not variables:
        return const(n)
    if n != 1:
        variables.append(const(n))
    return functools.reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), variables)


def binary(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr:
    a, b = value_of(left), value_of(right)
    if is_const(left) and is_const(right):
        return const(OPERATORS[type(op)](a, b))
    match op:
        case ast.Mult() if integer(left) is not None or integer(right) is not None:
            return product([left, right])
        case ast.Mult() if factors(left)[1] != 1:
            return product([left, right])
        case ast.Add() if a == 0:
            return right
        case ast.Add() | ast.Sub() | ast.LShift() | ast.RShift() if b == 0:
            return left
        case ast.Sub() if a == 0:
            return ast.UnaryOp(ast.USub(), right)
        case ast.Div() if b == 1:
            return left
        case ast.FloorDiv() | ast.Mod() if a == 0:
            return left
        case ast.FloorDiv() if (n := integer(right)) and factors(left)[1] % n == 0:
            variables, m = factors(left)
            return product([*variables, const(m // n)])
        case ast.BitAnd() if a is True or b is True:
            return right if a is True else left
        case ast.BitOr() if a is False or b is False:
            return right if a is False else left
    return ast.BinOp(left, op, right)


def conjunction(masks: Iterable[ast.expr]) -> ast.expr:
    result: ast.expr = const(True)
    for mask in masks:
        result = binary(result, ast.BitAnd(), mask)
    return result


def logic(op: ast.boolop, operands: Iterable[ast.expr]) -> ast.expr:
    """`and` or `or`. Takes operands only until one decides, as Python does."""
    deciding = isinstance(op, ast.Or)
    kept: list[ast.expr] = []
    for operand in operands:
        if kept and is_const(kept[-1]):
            kept.pop()
        if is_const(operand) and bool(operand.value) == deciding:
            kept = [operand] if operand.value is deciding else [*kept, operand]
            break
        kept.append(operand)
    if len(kept) > 1 and value_of(kept[-1]) is (not deciding):
        kept.pop()
    return kept[0] if len(kept) == 1 else ast.BoolOp(op, kept)
