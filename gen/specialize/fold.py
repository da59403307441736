"""Evaluates as much of an expression as the variant allows."""

import ast
from collections.abc import Callable
from typing import Any

from kernfit.specialize import access
from kernfit.specialize.algebra import OPERATORS, binary, logic
from kernfit.specialize.nodes import (
    ElementType,
    call,
    callee,
    const,
    integer,
    is_const,
    literal,
    rebuilt,
    same,
    value_of,
)
from kernfit.specialize.scope import Scope
from kernfit.templates._shared import arithmetic

PURE: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "tl.minimum": min,
    "tl.maximum": max,
    "cdiv": arithmetic.cdiv,
    "next_power_of_2": arithmetic.next_power_of_2,
    "bit_length": arithmetic.bit_length,
    "itemsize": lambda dtype: arithmetic.itemsize(dtype.name),
}
DTYPES = {*arithmetic.ITEMSIZES, "float64", "uint32"} - {"complex64"}


def fold(node: ast.expr, scope: Scope) -> ast.expr:
    """A simpler expression of the same value. `node` itself is left as it is."""
    match node:
        case ast.Constant():
            return node
        case ast.Name(identifier):
            if identifier in scope.tensors and identifier not in scope.bound:
                return ast.Name(scope.tensors[identifier].pointer, ast.Load())
            if identifier in arithmetic.ITEMSIZES:
                return literal(identifier)
            return scope.bound.get(identifier, node)
        case ast.Attribute(ast.Name("tl"), attribute) if attribute in DTYPES:
            return const(ElementType(attribute))
        case ast.BinOp(left, op, right):
            return _binary(fold(left, scope), op, fold(right, scope), scope)
        case ast.UnaryOp(op, operand):
            inner = fold(operand, scope)
            if is_const(inner):
                return const(OPERATORS[type(op)](inner.value))
            return ast.UnaryOp(op, inner)
        case ast.BoolOp(op, values):
            return logic(op, (fold(it, scope) for it in values))
        case ast.Compare(left, [op], [right]):
            return _compare(fold(left, scope), op, fold(right, scope), scope)
        case ast.IfExp(test, body, other):
            test = fold(test, scope)
            if is_const(test):
                return fold(body if test.value else other, scope)
            body, other = fold(body, scope), fold(other, scope)
            return body if same(body, other) else ast.IfExp(test, body, other)
        case ast.Subscript(ast.Name(tensor)) if tensor in scope.tensors:
            return access.Access(node, scope, fold).pointer()
        case ast.Subscript(value, index):
            inner = fold(value, scope)
            if is_const(inner):  # a mask or an index that is the same in every lane
                return inner
            return ast.Subscript(inner, fold(index, scope), ast.Load())
        case ast.Call():
            return scope.resolve(node, scope) or _call(node, scope)
    return rebuilt(node, lambda it: fold(it, scope))


def _binary(
    left: ast.expr, op: ast.operator, right: ast.expr, scope: Scope
) -> ast.expr:
    if (
        isinstance(op, ast.Mod)
        and (n := integer(right))
        and scope.divisor(left) % n == 0
    ):
        result: ast.expr = const(0)
    else:
        result = binary(left, op, right)
    if is_const(result):
        for operand in (left, right):
            if scope.kind(operand).tile:  # its shape still matters
                return call("tl.zeros_like", operand)
    return result


def _compare(left: ast.expr, op: ast.cmpop, right: ast.expr, scope: Scope) -> ast.expr:
    test = OPERATORS.get(type(op))
    if test and is_const(left) and is_const(right):
        return const(test(left.value, right.value))
    if test and value_of(right) is None and scope.kind(left).tile:
        return const(test(..., None))
    ordering = isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    if test and ordering and (limit := integer(right)) is not None:
        if (ends := scope.bounds(left)) and test(ends[0], limit) == test(
            ends[1], limit
        ):
            return const(test(ends[0], limit))
    return ast.Compare(left, [op], [right])


def _call(node: ast.Call, scope: Scope) -> ast.expr:
    function = callee(node)
    if function in access.HELPERS:
        return access.expand(function, node, scope, fold)
    node = rebuilt(node, lambda it: fold(it, scope))
    options = {it.arg: value_of(it.value) for it in node.keywords}
    idle = [key for key, value in options.items() if value is None]
    if options.get("mask") is True:
        idle += ["mask", "other"]
    node.keywords = [it for it in node.keywords if it.arg not in idle]
    if function in PURE and all(map(is_const, node.args)):
        return const(PURE[function](*map(value_of, node.args)))
    match function, node.func, node.args:
        case "known", _, [fact]:
            return const(bool(is_const(fact) and fact.value))
        case "ceiling", _, [size]:
            return size if (n := scope.ceiling(size)) is None else const(n)
        case "cdiv", _, [a, b]:
            if (n := integer(b)) and scope.divisor(a) % n == 0:
                return binary(a, ast.FloorDiv(), b)
            if n and (top := scope.ceiling(a)) and top <= n and not scope.in_kernel:
                return call("min", a, const(1))
            return call("tl.cdiv", a, b) if scope.in_kernel else node
        case "tl.minimum" | "tl.maximum" | "min" | "max", _, [a, b] if same(a, b):
            return a
        case "tl.where", _, [_, ast.Constant() as a, b] if same(a, b):
            return a
        case "tl.where", _, [ast.Constant(test), a, b]:
            if scope.kind(chosen := a if test else b).tile:
                return chosen
        case "tl.dot", _, [a, b, ast.Constant(None)]:
            node.args = [a, b]
        case _, ast.Attribute(value, "to"), [dtype] if not node.keywords:
            if is_const(value) or same(scope.kind(value).dtype, dtype):
                return value
    return node
