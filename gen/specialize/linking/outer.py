"""The names that a function takes from outside it."""

import ast
import functools
from collections.abc import Collection

from kernfit.specialize.kinds.spelling import kind_of
from kernfit.specialize.linking.arguments import Lookup, operands_of
from kernfit.specialize.nodes import TemplateFault, assigned, mentions


@functools.lru_cache(maxsize=1024)
def outer_names(function: ast.FunctionDef) -> frozenset[str]:
    """With those that it assigns from themselves, as in `x = x[i, :]`."""
    own = assigned(function.body) | {it.arg for it in function.args.args}
    narrowed = {
        it
        for node in ast.walk(function)
        if isinstance(node, ast.Assign | ast.AugAssign)
        for it in assigned([node])
        if isinstance(node, ast.AugAssign) or it in mentions(node.value)
    }
    return frozenset(
        {*operands_of(function)} | set(mentions(function)) - own | narrowed
    )


def check_assignments(
    function: ast.FunctionDef, outer: Collection[str], lookup: Lookup
) -> None:
    """A kernel may narrow an outer tensor, and assign to no other outer name."""
    for it in sorted(assigned(function.body).intersection(outer)):
        if (value := lookup(it)) is None or not kind_of(value).tensor:
            line = min(
                node.lineno
                for node in ast.walk(function)
                if isinstance(node, ast.Name)
                and isinstance(node.ctx, ast.Store)
                and node.id == it
            )
            problem = f"{function.name} assigns to the outer name {it}"
            raise TemplateFault(problem, it, line)
