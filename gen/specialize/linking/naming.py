"""Gives each variable the name that the template has for it, or a numbered one."""

import ast
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kernfit.specialize.nodes import MARK, call, const, name, same, spelling
from kernfit.specialize.prune import Overlaps
from kernfit.specialize.syntax import Note, remark, remarked


def unused(base: str, taken: Collection[str]) -> str:
    numbered = (f"{base}_{it}" for it in itertools.count(2))
    return next(it for it in itertools.chain([base], numbered) if it not in taken)


def variable_names(
    variables: Iterable[str],
    views: Mapping[str, str],
    overlaps: Overlaps,
    spelled: Mapping[str, str],
) -> dict[str, str]:
    """A view takes the name of the pointer that it narrows, once that is not needed."""
    variables = list(dict.fromkeys(variables))
    names = {it: it for it in variables if MARK not in it and it not in spelled}
    shared: set[str] = set()
    for it in sorted(variables, key=lambda it: it in views):
        root = views.get(it, "")
        if root in names and root not in shared | overlaps.get(it, set()):
            shared.add(root)
            names[it] = names[root]
        elif it not in names:
            wanted = spelled.get(it) or spelling(it)
            names[it] = unused(wanted, {*names.values(), "tl", "triton"})
    return names


def named(body: Sequence[ast.stmt], names: Mapping[str, str]) -> list[ast.stmt]:
    """A copy under these names, in which no assignment is to itself."""
    copies = (it if isinstance(it, Note) else _copied(it, names) for it in body)
    return [it for it in copies if not _is_idle(it)]


def part_blanks(function: ast.FunctionDef) -> None:
    """Gives each block its own `_`. Triton carries that name through branches and loops
    like any other, and refuses values of different types."""
    everywhere = [it for it in ast.walk(function) if isinstance(it, ast.Name)]
    if any(it.id == "_" and isinstance(it.ctx, ast.Load) for it in everywhere):
        return  # the template's own variable
    taken = {it.id for it in everywhere} - {"_"} | {it.arg for it in function.args.args}
    for node in ast.walk(function):
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            if not isinstance(block, list):
                continue
            targets = [it.targets[0] for it in block if isinstance(it, ast.Assign)]
            if isinstance(node, ast.For) and block is node.body and "_" in taken:
                targets.append(node.target)
            names = [it for target in targets for it in ast.walk(target)]
            blanks = [it for it in names if isinstance(it, ast.Name) and it.id == "_"]
            if blanks:
                taken.add(own := unused("_", taken))
                for it in blanks:
                    it.id = own


def _is_idle(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([ast.Name(target)], ast.IfExp(ast.Name(), yes, no)):
            return same(yes, name(target)) and same(no, name(target))
        case ast.Assign([ast.Name(target)], value):
            return same(value, name(target))
    return False


def _copied(node: Any, names: Mapping[str, str]) -> Any:
    kind = type(node)
    if kind is ast.Name:
        return ast.Name(names.get(node.id, node.id), node.ctx)
    if kind is ast.Constant:
        return _written(node)
    if kind is list:
        if node and isinstance(node[0], ast.stmt):
            return named(node, names)
        return [_copied(it, names) for it in node]
    if not getattr(node, "_fields", None):
        return node
    result = kind(
        **{it: _copied(getattr(node, it, None), names) for it in node._fields}
    )
    return remarked(result, remark(node)) if isinstance(node, ast.stmt) else result


def _written(constant: ast.Constant) -> ast.expr:
    match constant.value:
        case float(number) if math.isnan(number):
            return call("float", const("nan"))
        case int(number) | float(number) if repr(number).startswith("-"):
            return ast.UnaryOp(ast.USub(), const(-number))  # as in (-2) ** n
    return constant
