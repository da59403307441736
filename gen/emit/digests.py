"""The digest by which a tuning record says which kernels it was measured on."""

import ast
import hashlib
from collections.abc import Callable

# Fields that say nothing about what runs.
_IGNORED = frozenset({"ctx", "kind", "type_comment"})


def kernels_digest(*modules: str) -> str:
    """Of a variant's untuned module, then its tuned one if it has one.

    It is taken of the syntax trees, without docstrings. Imports are left out and each
    definition counts once, so a tuned module may repeat a kernel or import it.
    """
    definitions: dict[str, None] = {}
    for text in modules:
        for statement in ast.parse(text).body:
            if not isinstance(statement, ast.Import | ast.ImportFrom | ast.Expr):
                words: list[str] = []
                _spell(statement, words.append)
                definitions[" ".join(words)] = None
    return hashlib.sha256("\n".join(definitions).encode()).hexdigest()[:16]


def function_digest(function: ast.FunctionDef) -> str:
    """With its docstring, which may quote a variant's numbers."""
    words = [ast.get_docstring(function, False) or ""]
    _spell(function, words.append)
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def _spell(item: object, add: Callable[[str], None]) -> None:
    """Unlike `ast.dump`, the same in each Python: those add fields that stay empty."""
    if isinstance(item, ast.Name):
        add(item.id)
    elif isinstance(item, ast.Constant):
        add(ascii(item.value))
    elif isinstance(item, ast.JoinedStr):  # some Pythons put empty text between parts
        add("(JoinedStr")
        _spell([it for it in item.values if getattr(it, "value", None) != ""], add)
        add(")")
    elif isinstance(item, ast.AST):
        add(f"({type(item).__name__}")
        for field in item._fields:
            if (value := getattr(item, field, None)) and field not in _IGNORED:
                add(f":{field}")
                _spell(value, add)
        add(")")
    elif isinstance(item, list):
        for it in item:
            if not _is_docstring(it):
                _spell(it, add)
    else:
        add(ascii(item))


def _is_docstring(item: object) -> bool:
    return isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)
