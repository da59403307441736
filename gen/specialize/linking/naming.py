"""Gives each variable the name that the template has for it, or a numbered one."""

import ast
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kernfit.specialize.nodes import MARK, name, same, spelling
from kernfit.specialize.prune import Overlaps
from kernfit.specialize.syntax import Note, remark, remarked


def unused(base: str, taken: Collection[str]) -> str:
    numbered = (f"{base}_{it}" for it in itertools.count(2))
    return next(it for it in itertools.chain([base], numbered) if it not in taken)


def variable_names(
    variables: Iterable[str], views: Mapping[str, str], overlaps: Overlaps
) -> dict[str, str]:
    """A view takes the name of the pointer that it narrows, once that is not needed."""
    variables = list(dict.fromkeys(variables))
    names = {it: it for it in variables if MARK not in it}
    shared: set[str] = set()
    for it in sorted(variables, key=lambda it: it in views):
        root = views.get(it, "")
        if root in names and root not in shared | overlaps.get(it, set()):
            shared.add(root)
            names[it] = names[root]
        elif it not in names:
            names[it] = unused(spelling(it), {*names.values(), "tl", "triton"})
    return names


def named(body: Sequence[ast.stmt], names: Mapping[str, str]) -> list[ast.stmt]:
    """A copy under these names, in which no assignment is to itself."""
    copies = (it if isinstance(it, Note) else _copied(it, names) for it in body)
    return [it for it in copies if not _is_idle(it)]


def _is_idle(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([ast.Name(target)], value):
            return same(value, name(target))
    return False


def _copied(node: Any, names: Mapping[str, str]) -> Any:
    match node:
        case ast.Name(identifier):
            return ast.Name(names.get(identifier, identifier), node.ctx)
        case ast.Constant(int() | float() as number) if repr(number).startswith("-"):
            return ast.UnaryOp(ast.USub(), ast.Constant(-number))  # as in (-2) ** n
        case ast.Constant():
            return node
        case list():
            if any(isinstance(it, ast.stmt) for it in node):
                return named(node, names)
            return [_copied(it, names) for it in node]
        case ast.AST() if node._fields:
            parts = {key: _copied(it, names) for key, it in ast.iter_fields(node)}
            result: Any = type(node)(**parts)
            return (
                remarked(result, remark(node)) if isinstance(node, ast.stmt) else result
            )
    return node
