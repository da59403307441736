"""What Gluon needs of linking. `warp_specialize`'s partitions are linked as calls, and printed as pairs."""

import ast
from collections.abc import Sequence

from kernfit.specialize.nodes import TemplateFault, callee, const, rebuilt

SPECIALIZE = "gl.warp_specialize"


def as_calls(node: ast.Call) -> ast.Call:
    """With `function(a, b)` for each `(function, (a, b))`, so that it gets its outer names."""
    first, *others = node.args or [node]
    calls: list[ast.expr] = []
    for it in getattr(first, "elts", [first]):
        match it:
            case ast.Tuple([ast.Name() as function, ast.Tuple(arguments)]):
                calls.append(ast.copy_location(ast.Call(function, arguments, []), it))
            case _:
                raise TemplateFault(
                    f"a partition is {ast.unparse(it)}; expected (function, (arguments,))",
                    SPECIALIZE,
                )
    result = rebuilt(node, lambda it: it)
    result.args = [ast.List(calls, ast.Load()), *others]
    vars(result)["has_calls"] = True
    return result


def restore_pairs(functions: Sequence[ast.FunctionDef]) -> None:
    defined = {it.name for it in functions}
    for function in functions:
        for node in ast.walk(function) if is_gluon(function) else ():
            if isinstance(node, ast.Call) and callee(node) == SPECIALIZE:
                pairs = [_pair(it, defined) for it in getattr(node.args[0], "elts", [])]
                node.args = [ast.List(pairs, ast.Load()), *node.args[1:]]


def _pair(call: ast.expr, defined: set[str]) -> ast.expr:
    if not isinstance(call, ast.Call) or callee(call) not in defined:
        raise TemplateFault(
            "a partition is a single return; expected statements", SPECIALIZE
        )
    return ast.Tuple([call.func, ast.Tuple(call.args, ast.Load())], ast.Load())


def keep_layouts(functions: Sequence[ast.FunctionDef]) -> None:
    """An index that folds to zeros stays in its layout, which `tl.zeros_like` cannot give."""
    left = {it.name: it for it in functions}
    reached = [it.name for it in functions if is_gluon(it)]
    for name in reached:
        if function := left.pop(name, None):
            reached += map(callee, ast.walk(function))
            _Zeros().visit(function)


class _Zeros(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if callee(node) == "tl.zeros_like":
            return ast.BinOp(node.args[0], ast.BitAnd(), const(0))
        return node


def is_gluon(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(it).startswith("gluon.") for it in function.decorator_list)
