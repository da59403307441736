"""Small tools for Python syntax trees."""

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from kernfit.templates._shared.arithmetic import ITEMSIZES

MARK = "#"


class TemplateFault(Exception):
    """A template asks for something that cannot be.

    `line` is of the rendered text, unless there is a `file`. Without one, `word` helps
    to find the place.
    """

    def __init__(self, message: str, word: str = "", line: int = 0) -> None:
        super().__init__(message, word, line)
        self.message, self.word, self.line = message, word, line
        self.file: str | None = None


@dataclass(frozen=True)
class ElementType:
    """A dtype as a constant. It prints as kernels spell it."""

    name: str

    def __repr__(self) -> str:
        return "tl.uint64" if self.name == "complex64" else f"tl.{self.name}"


def const(value: Any) -> ast.Constant:
    return ast.Constant(value)


def literal(value: Any) -> ast.Constant:
    """The constant for an axis's value, where a dtype comes as its name."""
    return const(ElementType(value) if value in ITEMSIZES else value)


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def spelling(identifier: str) -> str:
    """A variable's name in the template. Its mark tells it from others of that name."""
    return identifier.partition(MARK)[0]


def expression(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def call(function: str, *args: ast.expr, **keywords: ast.expr) -> ast.Call:
    first, *attributes = function.split(".")
    target: ast.expr = name(first)
    for attribute in attributes:
        target = ast.Attribute(target, attribute, ast.Load())
    return ast.Call(target, list(args), [ast.keyword(*it) for it in keywords.items()])


def assign(target: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(target, ast.Store())], value, lineno=0)


def callee(node: ast.AST) -> str:
    """`f` or `module.f` for a call of one, else the empty string."""
    match node:
        case ast.Call(ast.Name(function)):
            return function
        case ast.Call(ast.Attribute(ast.Name(module), function)):
            return f"{module}.{function}"
    return ""


def is_const(node: ast.AST | None) -> TypeGuard[ast.Constant]:
    return isinstance(node, ast.Constant)


def value_of(node: ast.AST | None) -> Any:
    """A constant's value; Ellipsis for anything else."""
    return node.value if is_const(node) else ...


def integer(node: ast.AST) -> int | None:
    value = value_of(node)
    return value if type(value) is int else None


def same(a: ast.AST | None, b: ast.AST | None) -> bool:
    if a is None or b is None or type(a) is not type(b):
        return False
    if isinstance(a, ast.Constant) and isinstance(b, ast.Constant):
        return type(a.value) is type(b.value) and a.value == b.value
    return a is b or all(
        _same_part(getattr(a, it, None), getattr(b, it, None)) for it in a._fields
    )


def _same_part(a: Any, b: Any) -> bool:
    if isinstance(a, list):
        return len(a) == len(b) and all(map(_same_part, a, b))
    return same(a, b) if isinstance(a, ast.AST) else bool(a == b)


def parts(node: ast.AST) -> list[ast.AST]:
    """As `ast.iter_child_nodes`, without operators and contexts, and in half the time."""
    found: list[Any] = []
    for field in node._fields:
        if field != "ctx" and field != "op":
            part = getattr(node, field, None)
            found += part if type(part) is list else [part]
    return [it for it in found if isinstance(it, ast.AST)]


def mentions(node: ast.AST) -> list[str]:
    """Each use of a name. Remembered, as trees are shared and never changed."""
    if type(node) is ast.Name:
        return [node.id]
    if type(node) is ast.Constant:
        return []
    if "mentions" not in vars(node):
        vars(node)["mentions"] = [it for part in parts(node) for it in mentions(part)]
    return vars(node)["mentions"]


def effective(node: ast.Call) -> ast.Call:
    """A call that does more than give a value."""
    vars(node)["effect"] = True
    return node


def has_effect(node: ast.AST) -> bool:
    if type(node) is ast.Name or type(node) is ast.Constant:
        return False
    if "effect" not in vars(node):
        vars(node)["effect"] = any(map(has_effect, parts(node)))
    return bool(vars(node)["effect"])


def renamed(node: Any, names: Mapping[str, ast.expr]) -> Any:
    """A copy of an expression with these names replaced. What is known of it stays."""
    if isinstance(node, ast.Name):
        return names.get(node.id, node)
    if names.keys().isdisjoint(mentions(node)):
        return node
    result = rebuilt(node, lambda it: renamed(it, names))
    kept = {it: vars(node)[it] for it in ("known", "effect") if vars(node).get(it)}
    vars(result).update(kept)
    return result


def rebuilt(node: Any, change: Callable[[ast.expr], ast.expr]) -> Any:
    """A copy of a node with `change` applied to the expressions directly in it."""

    def visit(part: Any) -> Any:
        if isinstance(part, list):
            return [visit(it) for it in part]
        if isinstance(part, ast.keyword):
            return ast.keyword(part.arg, change(part.value))
        return change(part) if isinstance(part, ast.expr) else part

    return type(node)(**{field: visit(part) for field, part in ast.iter_fields(node)})


def assigned(body: Iterable[ast.stmt]) -> set[str]:
    """The names that these statements bind."""
    names: set[str] = set()
    for statement in body:
        match statement:
            case ast.Assign([target]) | ast.AugAssign(target) | ast.AnnAssign(target):
                names.update(mentions(target))
            case ast.For(target, _, inner):
                names.update(mentions(target), assigned(inner))
            case ast.If(_, inner, other) | ast.While(_, inner, other):
                names.update(assigned(inner), assigned(other))
    return names
