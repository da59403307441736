"""Prints specialized functions, with their comments and blank lines."""

import ast
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence

from kernfit.emit.formatting import WIDTH, formatted, formatted_header
from kernfit.specialize.linking.definitions import HOST_HELPERS
from kernfit.specialize.nodes import mentions
from kernfit.specialize.syntax import Note, drop_heading, is_docstring, remark


def module_text(functions: Sequence[ast.FunctionDef]) -> str:
    """The functions, of which `launch` is the last, below their imports."""
    used = {it for function in functions for it in mentions(function)}
    return imports(used) + unparse(functions)


def imports(
    used: Collection[str], more: Mapping[str, Sequence[str]] | None = None
) -> str:
    """Of the names that a module uses. `more` has some by the sibling that they are from."""
    lines = ["import triton\n"] * ("triton" in used)
    lines += ["import triton.language as tl\n"] * ("tl" in used)
    origins = {"._shared.arithmetic": [it for it in HOST_HELPERS if it in used]}
    relative = "".join(
        formatted(f"from .{module} import {', '.join(names)}")
        for module, names in (origins | dict(more or {})).items()
        if names
    )
    return "\n".join(filter(None, ["".join(lines), relative]))


def unparse(functions: Sequence[ast.FunctionDef]) -> str:
    """The definitions, formatted, each after two blank lines."""
    return "".join("\n\n" + "".join(_lines([it], "")) for it in functions)


def _tidy(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Without the comments of paragraphs that lost all their code."""
    kept: list[ast.stmt] = []
    for statement in [*body, Note()]:
        if isinstance(statement, Note) and not statement.text:
            drop_heading(kept)
            if not kept or isinstance(kept[-1], Note):
                continue
        kept.append(statement)
    return kept[:-1]


def _lines(body: Sequence[ast.stmt], indent: str) -> Iterator[str]:
    for statement in _tidy(body) or [ast.Pass()]:
        if isinstance(statement, Note):
            yield formatted(statement.text, indent) or "\n"
        elif isinstance(statement, ast.If):
            yield from _branches(statement, indent, "if")
        elif isinstance(statement, ast.For | ast.While | ast.FunctionDef):
            shell = copy.copy(statement)
            shell.body, shell.lineno = [], 0
            yield _remarked(ast.unparse(shell).strip(), statement, indent)
            yield from _lines(statement.body, indent + "    ")
        elif is_docstring(statement):
            text = f"def _():\n    {ast.unparse(ast.Module([statement], []))}"
            yield formatted(text, indent[4:]).partition("\n")[2]
        else:
            vars(statement).setdefault("lineno", 0)
            yield _remarked(_bare(statement), statement, indent)


def _bare(statement: ast.stmt) -> str:
    """Without the parentheses that `ast` puts around a tuple."""
    value = getattr(statement, "value", None)
    text = ast.unparse(statement)
    if isinstance(value, ast.Tuple) and len(value.elts) > 1:
        whole = ast.unparse(value)
        return text.removesuffix(whole) + whole[1:-1]
    return text


def _branches(branch: ast.If, indent: str, keyword: str) -> Iterator[str]:
    yield _remarked(f"{keyword} {ast.unparse(branch.test)}:", branch, indent)
    yield from _lines(branch.body, indent + "    ")
    match _tidy(branch.orelse):
        case []:
            pass
        case [ast.If() as chained]:
            yield from _branches(chained, indent, "elif")
        case rest:
            yield f"{indent}else:\n"
            yield from _lines(rest, indent + "    ")


def _remarked(text: str, statement: ast.stmt, indent: str) -> str:
    """A comment that does not fit goes above, where it breaks no line."""
    comment = formatted(remark(statement)).strip()
    lines = (formatted_header if hasattr(statement, "body") else formatted)(
        text, indent
    )
    if not comment:
        return lines
    if len(beside := f"{lines[:-1]}  {comment}") <= WIDTH and "\n" not in beside:
        return f"{beside}\n"
    return f"{indent}{comment}\n{lines}"
