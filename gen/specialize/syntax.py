"""Parsing that keeps comments and blank lines."""

import ast
import functools
import re
from collections.abc import Sequence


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


def source_lines(function: ast.FunctionDef) -> list[str]:
    """Of one that `parse` gave."""
    lines: list[str] = vars(function)["lines"]
    return lines[function.lineno - 1 : function.end_lineno]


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
                vars(statement)["lines"] = lines
            else:
                last = lines[(statement.end_lineno or 0) - 1].encode()
                match = re.search(r"(#.*)", last[statement.end_col_offset :].decode())
            result.append(remarked(statement, match[1] if match else ""))
        return result

    return annotate(ast.parse(source).body)


def code(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements that do something."""
    return [it for it in body if not isinstance(it, Note) and not is_docstring(it)]


def drop_heading(body: list[ast.stmt]) -> None:
    """Remove the comment lines at the end: what they were about is gone."""
    while body and isinstance(last := body[-1], Note) and last.text:
        body.pop()


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def ends(body: Sequence[ast.stmt]) -> bool:
    """Whether every way through it returns."""
    match code(body)[-1:]:
        case [ast.If(_, yes, no)]:
            return ends(yes) and ends(no)
        case last:
            return any(isinstance(it, ast.Return) for it in last)
