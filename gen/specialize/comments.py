"""Puts what a variant fixes into the comments and docstrings that name it."""

import ast
import re

from kernfit.specialize.kinds.spelling import bare, kind_of
from kernfit.specialize.nodes import spelling
from kernfit.specialize.scope import Scope

# A shape, a name in backticks, or one in capitals that is no symbol of a formula.
_NAMING = re.compile(r"(?<![\w\]])(\[.*?\])|`(\w+)`|\b([A-Z][A-Z_]{2,})\b")


def in_comment(comment: str, scope: Scope) -> str:
    """The sizes of a shape such as `# [BLOCK, K]`."""

    def size(word: re.Match[str]) -> str:
        value = scope.lookup(word[0])
        if value is None or not kind_of(value).whole:
            return word[0]
        return spelling(ast.unparse(bare(value) or value))

    return re.sub(r"(?<= )\[.*?\]", lambda it: re.sub(r"\w+", size, it[0]), comment)


def in_docstring(text: str, scope: Scope) -> str:
    """A shape gets its numbers, and any other name that is folded away its value."""

    def fixed(word: str) -> str | None:
        found = scope.lookup(word)
        value = bare(found) if found else None
        return ast.unparse(value) if value else None

    def filled(match: re.Match[str]) -> str:
        if match[1]:
            return re.sub(r"\w+", lambda it: fixed(it[0]) or it[0], match[1])
        value = fixed(match[2] or match[3])
        return f"{match[0]} (here {value})" if value else match[0]

    return _NAMING.sub(filled, text)
