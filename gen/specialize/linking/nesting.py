"""Moves the functions that launch kernels into `launch`, where they see its variables.

A template writes them so. Outside it, each would need a parameter for every name that its
kernels use, and each call an argument.
"""

import ast
from collections.abc import Iterator, Sequence

from kernfit.specialize.nodes import assigned, callee, mentions
from kernfit.specialize.syntax import Note


def launches(function: ast.FunctionDef) -> bool:
    return not function.decorator_list and "plan" in _parameters(function)


def nested(functions: Sequence[ast.FunctionDef]) -> list[ast.FunctionDef]:
    """Each function comes after those that it calls, and `launch` is the last."""
    *others, launch = functions
    inner = [it for it in others if launches(it)]
    for it in reversed(inner):
        _close_over(it, [*inner, launch])
    for it in [*inner, launch]:
        for node in ast.walk(it):
            vars(node).pop("mentions", None)
    if inner:
        names = {it.name for it in inner}
        first = next(i for i, it in enumerate(launch.body) if names & {*mentions(it)})
        while first and _is_comment(launch.body[first - 1]):
            first -= 1
        spaced = [each for it in inner for each in (Note(), it)]
        launch.body[first:first] = [*spaced, Note()]
    return [*(it for it in others if it not in inner), launch]


def _is_comment(statement: ast.stmt) -> bool:
    return isinstance(statement, Note) and bool(statement.text)


def _close_over(function: ast.FunctionDef, callers: Sequence[ast.FunctionDef]) -> None:
    """Drops each parameter that is always given the variable of `launch` of that name."""
    sites = list(_calls(function.name, callers))
    changed = assigned(function.body)
    kept = [
        i
        for i, it in enumerate(_parameters(function))
        if it in changed
        or any(
            getattr(call.args[i], "id", "") != it or it in own for call, own in sites
        )
    ]
    function.args.args = [function.args.args[i] for i in kept]
    for call, _ in sites:
        call.args = [call.args[i] for i in kept]


def _calls(
    title: str, callers: Sequence[ast.FunctionDef]
) -> Iterator[tuple[ast.Call, set[str]]]:
    """Each with the names that there hide those of `launch`, which is the last caller."""
    for caller in callers:
        hiding = {*_parameters(caller), *assigned(caller.body)}
        for it in ast.walk(caller):
            if isinstance(it, ast.Call) and callee(it) == title:
                yield it, set() if caller is callers[-1] else hiding


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [it.arg for it in function.args.args]
