"""Parsing and printing that keep comments and blank lines."""

import ast
import copy
import functools
import re
from collections.abc import Iterator, Sequence

from kernfit.formatting import WIDTH, formatted, formatted_header


class Note(ast.stmt):
    """A comment on a line of its own, or a blank line if the text is empty."""

    def __init__(self, text: str = "") -> None:
        self.text = text


def remark(statement: ast.stmt) -> str:
    """The comment at the end of a statement's line."""
    return str(getattr(statement, "remark", ""))


def remarked(statement: ast.stmt, text: str) -> ast.stmt:
    vars(statement)["remark"] = text
    return statement


@functools.lru_cache(maxsize=32)
def parse(source: str) -> list[ast.stmt]:
    """Remembered, as Jinja gives most variants of a family the same text."""
    lines = source.split("\n")

    def annotate(body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in body:
            parts = [statement, *getattr(statement, "decorator_list", [])]
            first = above = min(it.lineno for it in parts) - 1
            while above and lines[above - 1].strip()[:1] in ("", "#"):
                above -= 1
            result += [Note(line.strip()) for line in lines[above:first]]
            if hasattr(statement, "body"):
                for field in ("body", "orelse"):
                    setattr(statement, field, annotate(getattr(statement, field, [])))
                match = re.search(r":\s+(# .*)", lines[statement.lineno - 1])
            else:
                last = lines[(statement.end_lineno or 0) - 1].encode()
                match = re.search(r"(#.*)", last[statement.end_col_offset :].decode())
            result.append(remarked(statement, match[1] if match else ""))
        return result

    return annotate(ast.parse(source).body)


def code(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements that do something."""
    return [it for it in body if not isinstance(it, Note) and not _is_docstring(it)]


def drop_heading(body: list[ast.stmt]) -> None:
    """Remove the comment lines at the end: what they were about is gone."""
    while body and isinstance(last := body[-1], Note) and last.text:
        body.pop()


def unparse(functions: Sequence[ast.FunctionDef]) -> str:
    """The definitions, formatted, each after two blank lines."""
    return "".join("\n\n" + "".join(_lines([it], "")) for it in functions)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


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
        elif _is_docstring(statement):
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
