"""Reads the arguments of a call in a template, and puts them into an inlined body."""

import ast
from dataclasses import replace

from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import TemplateFault, rebuilt
from kernfit.specialize.scope import Scope, TensorRef


def named_tensor(node: ast.expr, scope: Scope) -> TensorRef | None:
    """The tensor that `x` or `x.T` (its last two dimensions swapped) names, if any."""
    match node:
        case ast.Name(identifier):
            return scope.tensors.get(identifier)
        case ast.Attribute(inner, "T") if tensor := named_tensor(inner, scope):
            sizes, strides = (
                (*it[:-2], it[-1], it[-2]) for it in (tensor.sizes, tensor.strides)
            )
            return replace(tensor, sizes=sizes, strides=strides)
    return None


def bind(
    function: ast.FunctionDef, node: ast.Call, scope: Scope
) -> dict[str, ast.expr]:
    parameters = [it.arg for it in function.args.args]
    given = dict(
        zip(reversed(parameters), reversed(function.args.defaults), strict=False)
    )
    given |= dict(zip(parameters, node.args, strict=False))
    given |= {str(it.arg): it.value for it in node.keywords}
    if set(given) != set(parameters) or len(node.args) > len(parameters):
        raise TemplateFault(
            f"wrong arguments in {ast.unparse(node)}", f"{function.name}("
        )
    return {it: fold(given[it], scope) for it in parameters}


def substituted(node: ast.expr, arguments: dict[str, ast.expr]) -> ast.expr:
    if isinstance(node, ast.Name):
        return arguments.get(node.id, node)
    result: ast.expr = rebuilt(node, lambda it: substituted(it, arguments))
    vars(result).update(
        {it: vars(node)[it] for it in ("dtype", "tile") if it in vars(node)}
    )
    return result
