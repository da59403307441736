"""The functions of an emitted module: their names, signatures and decorators."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import assign, expression, name, same
from kernfit.specialize.scope import Scope
from kernfit.specialize.syntax import Note, code, remarked
from kernfit.templates._shared.assumptions import MultipleOf


@dataclass(frozen=True)
class Interface:
    """The names that the runtime offers, in the order that signatures use."""

    names: Sequence[str]
    constexprs: Collection[str]
    unaligned: Collection[str]

    def is_constexpr(self, identifier: str) -> bool:
        local = identifier not in self.names
        return identifier in self.constexprs or local and identifier.isupper()


class Definitions:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.emitted: dict[str, ast.FunctionDef] = {}
        self.bodies: dict[str, list[list[ast.stmt]]] = {}

    def emit(
        self,
        title: str,
        parameters: list[str],
        body: list[ast.stmt],
        decorator: ast.expr,
    ) -> str:
        """Add a function, numbered if another of its name came out differently."""
        for number in range(1, len(self.emitted) + 2):
            unique = title if number == 1 else f"{title}_{number}"
            if any(it is body for it in self.bodies.get(unique, [])):
                break
            function = self.define(unique, parameters, body, [decorator])
            other = self.emitted.setdefault(unique, function)
            if other is function or same(other, function):
                self.bodies.setdefault(unique, []).append(body)
                break
        return unique

    def define(
        self,
        title: str,
        parameters: list[str],
        body: list[ast.stmt],
        decorators: list[ast.expr],
    ) -> ast.FunctionDef:
        typed = [
            (
                f"{it}: tl.constexpr"
                if decorators and self.interface.is_constexpr(it)
                else it
            )
            for it in parameters
        ]
        (function,) = ast.parse(f"def {title}({', '.join(typed)}): ...").body
        assert isinstance(function, ast.FunctionDef)
        texts = [it for it in body if not isinstance(it, Note) and not code([it])]
        function.body = texts + [it for it in body if it not in texts]
        function.decorator_list = decorators
        return function

    def decorator(
        self, function: ast.FunctionDef, free: list[str], scope: Scope
    ) -> ast.expr:
        lists = {"do_not_specialize_on_alignment": list(self.interface.unaligned)}
        for decorator in function.decorator_list:
            for keyword in getattr(decorator, "keywords", []):
                names = ast.literal_eval(keyword.value)
                lists[keyword.arg] = [
                    ast.unparse(fold(name(it), scope)) for it in names
                ]
        kept = {key: [it for it in free if it in names] for key, names in lists.items()}
        options = ", ".join(f"{key}={names}" for key, names in kept.items() if names)
        return expression(f"triton.jit({options})" if options else "triton.jit")


def hints(parameters: list[str], scope: Scope) -> list[ast.stmt]:
    """Triton finds multiples of 16 itself. Smaller ones it has to be shown."""
    found = []
    for it in parameters:
        limit = scope.limits.get(it)
        if isinstance(limit, MultipleOf) and 1 < (n := limit.n & -limit.n) < 16:
            hint = assign(it, expression(f"{it} // {n} * {n}"))
            found.append(remarked(hint, "# exact; keeps accesses wide"))
    return found
