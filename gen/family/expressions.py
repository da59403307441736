"""Checks the expressions of a declaration, and reads heuristics that are functions."""

import ast
import builtins
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType

from kernfit import spec
from kernfit.errors import UserError, suggest
from kernfit.spec import Derived, Family, Knob, Rule, Tensor
from kernfit.templates._shared.arithmetic import ITEMSIZES

FUNCTIONS = ("bit_length", "cdiv", "itemsize", "next_power_of_2")
OF_THE_VARIANT = ("known", "ceiling")
OF_THE_GPU = (
    "processors",
    "shared_memory",
    "cuda_capability",
    "gluon_capability",
    "generic",
    "index_bits",
)


@dataclass(frozen=True)
class Written:
    """A function's source at its own lines, and what its global names stand for."""

    file: str
    source: str
    parameters: list[str]
    constants: dict[str, object]
    functions: dict[str, FunctionType | str]  # a string is one that `spec` offers


def names_in(expression: str) -> set[str]:
    return set(_names_in(expression))


@functools.cache
def _names_in(expression: str) -> set[str]:
    nodes = ast.walk(ast.parse(expression.strip(), mode="eval"))
    return {it.id for it in nodes if isinstance(it, ast.Name)}


def checked(family: Family, path: Path) -> Family:
    """The family, with rules that need nothing but the axes: they are tested first."""
    declared = [it for it in family.declarations if hasattr(it, "name")]
    plain = {it.name for it in declared if not isinstance(it, Derived | Knob | Tensor)}
    earlier = plain | {*FUNCTIONS, *ITEMSIZES, "min", "max"}
    for derived in family.all(Derived):
        earlier.add(derived.name)
        _check(derived.expression, earlier, path)
    for rule in family.all(Rule):
        _check(rule.expression, earlier, path)
    earlier |= {*OF_THE_GPU, *OF_THE_VARIANT, "stride", "tl"}
    for tensor in family.all(Tensor):
        earlier |= {tensor.name, *(f"{tensor.name}_stride_{it}" for it in tensor.dims)}
    for knob in family.all(Knob):
        if isinstance(knob.heuristic, FunctionType):
            _check_function(knob.heuristic, earlier)
        else:
            _check(knob.heuristic, earlier, path, vars(builtins))
        earlier.add(knob.name)
    items = [
        (
            replace(it, expression=_expanded(it.expression, family))
            if isinstance(it, Rule)
            else it
        )
        for it in family.declarations
    ]
    return replace(family, declarations=items)


def _check(
    text: object, valid: set[str], path: Path, also: Collection[str] = ()
) -> None:
    try:
        names = names_in(text)  # type: ignore[arg-type]
    except (AttributeError, SyntaxError, TypeError):
        problem = f"{text!r} is not a Python expression in quotes"
        raise UserError(f"{_place(path, text, repr(text))}: {problem}") from None
    for it in sorted(names.difference(valid, also)):
        raise UserError(f"{_place(path, text, it)}: {_undeclared(it, valid)}")


def _undeclared(name: str, valid: Collection[str]) -> str:
    nearest = suggest(name, sorted(valid)).partition(" (")[0]
    return f"{name!r} is not declared before it is used; {nearest}"


def _place(path: Path, text: object, word: str) -> str:
    """The line of this very string, or else of one with the word in it."""
    nodes = [
        it
        for it in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(it, ast.Constant)
    ]
    exact = [it for it in nodes if isinstance(text, str) and it.value == text]
    pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)")
    near = [
        it for it in nodes if isinstance(it.value, str) and pattern.search(it.value)
    ]
    lines = [it.lineno for it in exact or near * isinstance(text, str)]
    return f"{path}:{min(lines)}" if lines else str(path)


def _check_function(function: FunctionType, valid: set[str]) -> None:
    found = written(function)
    for it in found.parameters:
        if it not in valid:
            place = f"{found.file}:{function.__code__.co_firstlineno}"
            raise UserError(f"{place}: {_undeclared(it, valid)}")


def _expanded(expression: str, family: Family) -> str:
    derived = {it.name: it.expression for it in family.all(Derived)}

    class Expand(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            if node.id not in derived or node.id in names_in(derived[node.id]):
                return node
            return self.visit(ast.parse(derived[node.id].strip(), mode="eval").body)

    if not names_in(expression) & derived.keys():
        return expression
    return ast.unparse(Expand().visit(ast.parse(expression.strip(), mode="eval")))


@functools.cache
def written(function: FunctionType) -> Written:
    """Raises if `gen` cannot copy the function into a package."""
    code = function.__code__
    place = f"{code.co_filename}:{code.co_firstlineno}"
    if function.__name__ == "<lambda>" or hasattr(function, "__wrapped__"):
        raise UserError(f"{place}: a heuristic is a string, or a plain `def`")
    lines = Path(code.co_filename).read_text("utf-8-sig").splitlines(keepends=True)
    block = inspect.getblock(lines[code.co_firstlineno - 1 :])
    source = "\n" * (code.co_firstlineno - 1) + textwrap.dedent("".join(block))
    found = Written(
        code.co_filename, source, list(inspect.signature(function).parameters), {}, {}
    )
    outside = (
        vars(builtins)
        | function.__globals__
        | dict(inspect.getclosurevars(function).nonlocals)
    )
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    for node in (
        it
        for part in [*definition.body, *definition.args.defaults]
        for it in ast.walk(part)
    ):
        if isinstance(node, ast.Name) and node.id not in code.co_varnames:
            _resolve(node, outside, found)
    return found


def _resolve(node: ast.Name, outside: dict[str, object], found: Written) -> None:
    place = f"{found.file}:{node.lineno}"
    if node.id not in outside:
        raise UserError(f"{place}: {node.id!r} is neither a parameter nor defined")
    value = outside[node.id]
    offered = [it for it in (*FUNCTIONS, *OF_THE_VARIANT) if getattr(spec, it) is value]
    if offered or isinstance(value, FunctionType):
        found.functions[node.id] = offered[0] if offered else value  # type: ignore[assignment]
    elif _is_constant(value):
        found.constants[node.id] = value
    elif value is not vars(builtins).get(node.id):
        raise UserError(
            f"{place}: a heuristic cannot use {node.id}, which is no number, string, "
            "tuple or plain function"
        )


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


def called(heuristic: Callable[..., object], values: dict[str, object]) -> object:
    """What a function gives for a call with these values."""
    return heuristic(
        **{it: values[it] for it in inspect.signature(heuristic).parameters}
    )
