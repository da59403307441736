"""Removes the statements whose results nothing uses."""

import ast
from collections.abc import Sequence

from kernfit.specialize.nodes import mentions
from kernfit.specialize.syntax import Note, code, drop_heading, remark, remarked


def prune(body: Sequence[ast.stmt], live: set[str]) -> list[ast.stmt]:
    """`live` comes in as the names needed afterwards, and leaves as those before."""
    decided = [(it, _statement(it, live)) for it in reversed(body)]
    result: list[ast.stmt] = []
    for statement, kept in reversed(decided):
        if kept is not None:
            result.append(remarked(kept, remark(statement)))
        elif isinstance(statement, ast.If | ast.For):
            drop_heading(result)
    return result


def _statement(statement: ast.stmt, live: set[str]) -> ast.stmt | None:
    match statement:
        case Note():
            return statement
        case ast.Assign([target], value):
            if not live.intersection(mentions(target)):
                return None
            statement = ast.Assign([_blanked(target, live)], value)
            live.difference_update(mentions(target))
            live.update(mentions(value))
            return statement
        case ast.AugAssign(ast.Name(identifier)) if identifier not in live:
            return None
        case ast.If():
            return _branch(statement, live)
        case ast.For(target, steps, body):
            inner, needed = _loop(body, live)
            if not code(inner):
                return None
            live.update(needed - set(mentions(target)), mentions(steps))
            return ast.For(_blanked(target, needed), steps, inner, [])
        case ast.While(test, body):
            live.update(mentions(test))
            inner, needed = _loop(body, live)
            live.update(needed)
            return ast.While(test, inner, [])
    live.update(mentions(statement))
    return statement


def _blanked(target: ast.expr, live: set[str]) -> ast.expr:
    if isinstance(target, ast.Tuple):
        return ast.Tuple([_blanked(it, live) for it in target.elts], ast.Store())
    return target if live.intersection(mentions(target)) else ast.Name("_", ast.Store())


def _branch(branch: ast.If, live: set[str]) -> ast.stmt | None:
    yes, no = set(live), set(live)
    body, other = prune(branch.body, yes), prune(branch.orelse, no)
    if not code(body) and not code(other):
        return None
    live.clear()
    live.update(yes, no, mentions(branch.test))
    if not code(body):
        return ast.If(ast.UnaryOp(ast.Not(), branch.test), other, [])
    return ast.If(branch.test, body, other)


def _loop(body: Sequence[ast.stmt], live: set[str]) -> tuple[list[ast.stmt], set[str]]:
    after = set(live)
    while True:
        needed = set(after)
        inner = prune(body, needed)
        if needed <= after:
            return inner, needed
        after |= needed
