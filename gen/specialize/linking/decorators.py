"""The decorators that a template's function may have."""

import ast

from kernfit.specialize.nodes import TemplateFault

LISTS = ("do_not_specialize", "do_not_specialize_on_alignment")


def check_decorators(function: ast.FunctionDef) -> None:
    for it in function.decorator_list:
        if not _is_known(it):
            text = ast.unparse(it)
            raise TemplateFault(
                f"{function.name} has the decorator @{text}, which cannot be generated; "
                f"expected @triton.jit or @gluon.jit, with at most {' and '.join(LISTS)} as lists of names",
                text,
                it.lineno,
            )


def listed(function: ast.FunctionDef) -> dict[str, list[str]]:
    """The names in each of the decorator's lists."""
    return {
        str(keyword.arg): ast.literal_eval(keyword.value)
        for decorator in function.decorator_list
        for keyword in getattr(decorator, "keywords", [])
    }


def _is_known(decorator: ast.expr) -> bool:
    match decorator:
        case ast.Attribute(ast.Name("triton" | "gluon"), "jit"):
            return True
        case ast.Call(ast.Attribute(ast.Name("triton" | "gluon"), "jit"), [], keywords):
            return all(it.arg in LISTS and _is_names(it.value) for it in keywords)
    return False


def _is_names(node: ast.expr) -> bool:
    return isinstance(node, ast.List | ast.Tuple | ast.Set) and all(
        isinstance(getattr(it, "value", None), str) for it in node.elts
    )
