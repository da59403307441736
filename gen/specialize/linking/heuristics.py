"""A knob's heuristic as an expression of `launch`."""

import ast
import functools
from collections.abc import Callable
from types import FunctionType

from kernfit.family.expressions import written
from kernfit.specialize import syntax
from kernfit.specialize.linking.declared import parsed
from kernfit.specialize.nodes import call, expression


def heuristic_of(heuristic: str | Callable[..., object]) -> ast.expr:
    """A function becomes a call that carries its definition."""
    if isinstance(heuristic, str):
        return parsed(heuristic)
    assert isinstance(heuristic, FunctionType)
    node = call(heuristic.__name__)
    vars(node)["definition"] = functools.partial(_definition, heuristic, True)
    return node


@functools.cache
def _definition(function: FunctionType, by_name: bool) -> ast.FunctionDef:
    """With its constants put in. `by_name` makes operands of its parameters."""
    found = written(function)
    (definition,) = syntax.code(syntax.parse.__wrapped__(found.source))
    assert isinstance(definition, ast.FunctionDef)

    class Resolve(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id in found.constants:
                return ast.copy_location(_constant(found.constants[node.id]), node)
            return node

        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            match found.functions.get(getattr(node.func, "id", "")):
                case str(offered):
                    node.func = expression(offered)
                case FunctionType() as other:
                    vars(node)["definition"] = functools.partial(
                        _definition, other, False
                    )
            return node

    Resolve().visit(definition)
    if by_name:
        signature = definition.args
        signature.kwonlyargs = [*signature.args, *signature.kwonlyargs]
        signature.kw_defaults = [None] * len(signature.kwonlyargs)
        signature.args, signature.defaults = [], []
    vars(definition)["file"] = found.file
    return definition


def _constant(value: object) -> ast.expr:
    if isinstance(value, tuple):
        return ast.Tuple(list(map(_constant, value)), ast.Load())
    return ast.Constant(value)  # type: ignore[arg-type]
