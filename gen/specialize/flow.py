"""Folds statements in order: constants flow on, and decided branches go."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace

from kernfit.specialize.access import Access
from kernfit.specialize.algebra import binary
from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import (
    TemplateFault,
    assign,
    assigned,
    callee,
    const,
    integer,
    is_const,
    mentions,
    name,
    same,
)
from kernfit.specialize.scope import Kind, Scope
from kernfit.specialize.syntax import Note, code, drop_heading, remark, remarked


def fold_block(body: Sequence[ast.stmt], scope: Scope) -> list[ast.stmt]:
    result: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, Note):
            result.append(Note(_fill(statement.text, scope)))
            continue
        folded = _statement(statement, scope)
        if isinstance(statement, ast.If | ast.For) and not code(folded):
            drop_heading(result)
        if len(folded) == 1 and type(folded[0]) is type(statement):
            remarked(folded[0], remark(folded[0]) or _fill(remark(statement), scope))
        result += folded
        if any(isinstance(it, ast.Return) for it in folded):
            break
    return result


def _fill(comment: str, scope: Scope) -> str:
    """Put this variant's sizes into a shape comment such as `# [BLOCK, K]`."""

    def size(word: re.Match[str]) -> str:
        return ast.unparse(scope.bound[word[0]]) if word[0] in scope.bound else word[0]

    return re.sub(r"(?<= )\[.*?\]", lambda it: re.sub(r"\w+", size, it[0]), comment)


def _statement(statement: ast.stmt, scope: Scope) -> list[ast.stmt]:
    match statement:
        case ast.Assign(
            [ast.Name(target)], ast.Subscript(ast.Name(tensor)) as value
        ) if (tensor in scope.tensors):
            return _view(target, tensor, value, scope)
        case ast.Assign([ast.Name(target)], value):
            if callee(value) == "scratch":  # the resolver needs its name
                vars(value)["target"] = target
            return _rename(target, fold(value, scope), scope)
        case ast.Assign([ast.Tuple(targets) as target], value):
            return _unpack(target, targets, fold(value, scope), scope)
        case ast.AugAssign(ast.Name(target), op, value):
            return _update(target, op, fold(value, scope), scope)
        case ast.If():
            return _branch(statement, scope)
        case ast.For(ast.Name()):
            return _loop(statement, scope)
        case ast.While(test, body):
            scope.forget(assigned(body))
            test = fold(test, scope)
            return [ast.While(test, _repeated(body, scope), [])]
        case ast.Expr(value):
            return [ast.Expr(fold(value, scope))]
        case ast.Return(value):
            return [ast.Return(value and fold(value, scope))]
        case ast.Pass():
            return []
    line = ast.unparse(statement).split("\n")[0]
    raise TemplateFault(f"templates cannot hold this kind of statement: {line}", line)


def _rename(target: str, value: ast.expr, scope: Scope) -> list[ast.stmt]:
    """An assignment, which may give a tensor, or one of two of a shape, another name."""
    match value:
        case ast.Name(tensor) if tensor in scope.tensors:
            scope.tensors[target] = scope.tensors[tensor]
            return []
        case ast.IfExp(test, ast.Name(a), ast.Name(b)) if {
            a,
            b,
        } <= scope.tensors.keys():
            first, second = scope.tensors[a], scope.tensors[b]
            names = [f"{target}_stride_{i}" for i in range(len(first.strides))]
            pairs = zip(names, first.strides, second.strides, strict=True)
            choices = [
                _assign(it, ast.IfExp(test, x, y), scope)[0] for it, x, y in pairs
            ]
            dtype = first.dtype if same(first.dtype, second.dtype) else None
            strides = tuple(map(name, names))
            scope.tensors[target] = replace(
                first, pointer=target, strides=strides, dtype=dtype
            )
            return [*choices, *_assign(target, value, scope)]
    return _assign(target, value, scope)


def _assign(target: str, value: ast.expr, scope: Scope) -> list[ast.stmt]:
    if same(value, name(target)):
        return []
    kind = scope.kind(value)
    scope.forget([target])
    scope.kinds[target] = kind
    if isinstance(value, ast.Constant | ast.Name):
        scope.bound[target] = value
    return [assign(target, value)]


def _update(
    target: str, op: ast.operator, value: ast.expr, scope: Scope
) -> list[ast.stmt]:
    result = binary(scope.bound.get(target, name(target)), op, value)
    if target in scope.bound or same(result, name(target)):
        return _assign(target, result, scope)
    scope.kinds[target] = scope.kind(result)
    scope.forget([target])
    return [ast.AugAssign(name(target), op, value)]


def _unpack(
    target: ast.expr, targets: list[ast.expr], value: ast.expr, scope: Scope
) -> list[ast.stmt]:
    names = mentions(target)
    if isinstance(value, ast.Tuple) and len(value.elts) == len(targets):
        if not any(
            set(names[:i]) & set(mentions(it)) for i, it in enumerate(value.elts)
        ):
            pairs = zip(names, value.elts, strict=True)
            return [it for pair in pairs for it in _assign(*pair, scope)]
    kind = Kind(scope.kind(value).tile)
    scope.forget(names)
    scope.kinds.update(dict.fromkeys(names, kind))
    return [ast.Assign([target], value)]


def _view(target: str, tensor: str, value: ast.expr, scope: Scope) -> list[ast.stmt]:
    """`q = q[b, :, h, :]` moves the pointer, and leaves a tensor of two dimensions."""
    access = Access(value, scope, fold)
    pointer = access.pointer()
    if not any(isinstance(it, ast.Slice) for it in access.indices):
        return _assign(target, pointer, scope)
    moved = access.tensor.pointer if target == tensor else target
    scope.tensors[target] = access.view(moved)
    return [] if same(pointer, name(moved)) else [assign(moved, pointer)]


def _branch(branch: ast.If, scope: Scope) -> list[ast.stmt]:
    test = fold(branch.test, scope)
    if is_const(test):
        return fold_block(branch.body if test.value else branch.orelse, scope)
    yes, no = scope.fork(), scope.fork()
    body, other = fold_block(branch.body, yes), fold_block(branch.orelse, no)
    scope.join(yes, no)
    return [ast.If(test, body, other)]


def _loop(loop: ast.For, scope: Scope) -> list[ast.stmt]:
    (variable,) = mentions(loop.target)
    steps = fold(loop.iter, scope)
    if isinstance(steps, ast.Call):
        bounds = [it for it in map(integer, steps.args) if it is not None]
        if len(bounds) == len(steps.args) and len(trips := range(*bounds)) <= 1:
            if not trips:
                return []
            _assign(variable, const(trips[0]), scope)
            return fold_block(loop.body, scope)
    scope.forget({variable, *assigned(loop.body)})
    scope.kinds[variable] = Kind()
    return [ast.For(loop.target, steps, _repeated(loop.body, scope), [])]


def _repeated(body: Sequence[ast.stmt], scope: Scope) -> list[ast.stmt]:
    inner = scope.fork()
    result = fold_block(body, inner)
    scope.join(scope.fork(), inner)
    return result
