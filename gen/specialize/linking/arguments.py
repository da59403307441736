"""Matches the arguments of a call with what a template's function declares."""

import ast
from collections.abc import Callable

from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import TemplateFault
from kernfit.specialize.scope import Scope

Lookup = Callable[[str], ast.expr | None]


def operands_of(function: ast.FunctionDef) -> list[str]:
    """What a function lists after `*`. One that lists any sees no other outer name."""
    return [it.arg for it in function.args.kwonlyargs]


def bind(
    function: ast.FunctionDef, node: ast.Call, scope: Scope
) -> dict[str, ast.expr]:
    """The arguments that the call gives, folded in the order that it gives them."""
    parameters = [it.arg for it in function.args.args]
    given = dict(zip(parameters, node.args, strict=False))
    keywords = {str(it.arg): it.value for it in node.keywords}
    wrong = len(node.args) > len(parameters) or given.keys() & keywords.keys()
    optional = parameters[len(parameters) - len(function.args.defaults) :]
    given |= keywords
    wrong = wrong or given.keys() - {*parameters, *operands_of(function)}
    if wrong or set(parameters) - {*given, *optional} or function.args.vararg:
        raise TemplateFault(
            f"wrong arguments in {ast.unparse(node)}", f"{function.name}("
        )
    return {key: fold(it, scope) for key, it in given.items()}


def defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    signature = function.args
    pairs = [
        *zip(reversed(signature.args), reversed(signature.defaults), strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    return {it.arg: value for it, value in pairs if value is not None}


def operand(function: ast.FunctionDef, wanted: str, lookup: Lookup) -> ast.expr | None:
    """One that is not passed is the outer name of its spelling, or else has its default."""
    value = lookup(wanted)
    if value is None and wanted not in defaults(function):
        raise TemplateFault(f"{function.name} needs the operand {wanted}", wanted)
    return value
