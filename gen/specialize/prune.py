"""Removes the statements that have no effect, and whose results nothing uses."""

import ast
from collections.abc import Sequence

from kernfit.specialize.kinds.dtypes import CONSTEXPR
from kernfit.specialize.kinds.spelling import kind_of
from kernfit.specialize.nodes import has_effect, mentions
from kernfit.specialize.syntax import Note, code, drop_heading, remark, remarked

Overlaps = dict[str, set[str]]  # for each variable, those needed after it is assigned


def prune(
    body: Sequence[ast.stmt], live: set[str], overlaps: Overlaps | None = None
) -> list[ast.stmt]:
    """`live` comes in as the names needed afterwards, and leaves as those before."""
    overlaps = {} if overlaps is None else overlaps
    decided = [(it, _statement(it, live, overlaps)) for it in reversed(body)]
    result: list[ast.stmt] = []
    for statement, kept in reversed(decided):
        if kept is not None:
            result.append(remarked(kept, remark(statement)))
        elif isinstance(statement, ast.If | ast.For):
            drop_heading(result)
    return result


def _statement(
    statement: ast.stmt, live: set[str], overlaps: Overlaps
) -> ast.stmt | None:
    match statement:
        case Note():
            return statement
        case (
            ast.Assign([target], value)
            | ast.AugAssign(target, _, value)
            | ast.AnnAssign(target, _, ast.expr() as value)
        ):
            targets = mentions(target)
            if live.isdisjoint(targets):
                return _effect(value, live)
            for it in targets:
                overlaps.setdefault(it, set()).update(live)
            if isinstance(statement, ast.Assign):
                statement = ast.Assign([_blanked(target, live)], value)
            if not isinstance(statement, ast.AugAssign):
                live.difference_update(targets)
            live.update(mentions(value))
            return statement
        case ast.If():
            return _branch(statement, live, overlaps)
        case ast.For(target, steps, body):
            inner, needed = _loop(body, live, overlaps)
            if not code(inner) and not has_effect(steps):
                if live.isdisjoint(mentions(target)):
                    return None
            live.update(needed - set(mentions(target)), mentions(steps))
            return ast.For(_blanked(target, needed), steps, inner, [])
        case ast.While(test, body):
            live.update(mentions(test))
            inner, needed = _loop(body, live, overlaps)
            live.update(needed)
            return ast.While(test, inner, [])
        case ast.Return():
            live.clear()
    live.update(mentions(statement))
    return statement


def _effect(value: ast.expr, live: set[str]) -> ast.stmt | None:
    """What is left of an expression whose value nothing uses."""
    if not has_effect(value):
        return None
    live.update(mentions(value))
    if isinstance(value, ast.Call):
        return ast.Expr(value)
    return ast.Assign([ast.Name("_", ast.Store())], value)


def _blanked(target: ast.expr, live: set[str]) -> ast.expr:
    if isinstance(target, ast.Tuple):
        return ast.Tuple([_blanked(it, live) for it in target.elts], ast.Store())
    return target if live.intersection(mentions(target)) else ast.Name("_", ast.Store())


def _branch(branch: ast.If, live: set[str], overlaps: Overlaps) -> ast.stmt | None:
    yes, no = set(live), set(live)
    body, other = prune(branch.body, yes, overlaps), prune(branch.orelse, no, overlaps)
    if not code(body) and not code(other):
        return _effect(branch.test, live)
    live.clear()
    live.update(yes, no, mentions(branch.test))
    if not code(body) and kind_of(branch.test).types <= {*CONSTEXPR, "int1"}:
        return ast.If(ast.UnaryOp(ast.Not(), branch.test), other, [])
    return ast.If(branch.test, body, other)


def _loop(
    body: Sequence[ast.stmt], live: set[str], overlaps: Overlaps
) -> tuple[list[ast.stmt], set[str]]:
    after = set(live)
    while True:
        needed = set(after)
        inner = prune(body, needed, overlaps)
        if needed <= after:
            return inner, needed | live
        after |= needed
