"""The functions of an emitted module: their names, signatures and decorators."""

import ast
import builtins
import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kernfit.specialize.linking.closure import Interface as Interface
from kernfit.specialize.linking.naming import named, part_blanks, unused, variable_names
from kernfit.specialize.linking.nesting import launches
from kernfit.specialize.linking.partitions import is_gluon
from kernfit.specialize.linking.titles import constant_words, titles
from kernfit.specialize.nodes import (
    MARK,
    TemplateFault,
    assign,
    assigned,
    expression,
    mentions,
    same,
    spelling,
)
from kernfit.specialize.prune import Overlaps, prune
from kernfit.specialize.scope import Notes, Scope
from kernfit.specialize.syntax import Note, code, is_docstring
from kernfit.templates._shared.assumptions import MultipleOf

HOST_HELPERS = ("bit_length", "cdiv", "itemsize", "next_power_of_2")
GLUON_MODULES = ("cpasync", "gl", "gluon", "hopper", "mbarrier", "smem", "tma")
GLOBALS = {"tl", *GLUON_MODULES, *HOST_HELPERS, *vars(builtins)}


@dataclass(frozen=True)
class Body:
    """The live statements of a function, and the variables that they need from outside."""

    statements: list[ast.stmt]
    free: list[str]
    overlaps: Overlaps


class Definitions:
    """Until `finished`, a function goes by a marked name, as it may yet turn out unused."""

    def __init__(self, interface: Interface, notes: Notes) -> None:
        self.interface, self.notes = interface, notes
        self.emitted: dict[str, ast.FunctionDef] = {}
        self.workarounds: set[str] = set()  # by their names in the template
        self._constants: dict[str, list[str]] = {}
        self._order = {it: index for index, it in enumerate(["plan", *interface.names])}

    def order_by(self, variables: Sequence[str]) -> None:
        """Further ones that come first in signatures."""
        self._order |= {it: n for n, it in enumerate(variables, len(self._order))}

    def close(
        self, statements: list[ast.stmt], mark: str, parameters: Collection[str] = ()
    ) -> Body:
        """`mark` is that of the function's own variables."""
        live: set[str] = set()
        overlaps: Overlaps = {}
        statements = prune(statements, live, overlaps)
        own = assigned(statements)
        live -= self.emitted.keys() | own.difference(parameters)
        for it in sorted(live.difference(parameters)):
            if it.endswith(mark) or not (
                MARK in it or it in self._order or it in GLOBALS
            ):
                raise undefined(it, statements)
        free = [it for it in live if MARK in it or it in self._order]
        last = len(self._order)
        free.sort(key=lambda it: (self._order.get(it, last), spelling(it), len(it), it))
        return Body(
            statements, free, {it: overlaps[it] for it in own if it in overlaps}
        )

    def emit(
        self,
        written: ast.FunctionDef,
        parameters: Sequence[str],
        body: Body,
        constexprs: Collection[str] = (),
        lists: Mapping[str, Collection[str]] | None = None,
        fixed: Mapping[str, ast.expr] | None = None,
        title: str = "",
        spelled: Mapping[str, str] | None = None,
    ) -> str:
        """Add a form of a template's function, unless it is there.

        With `lists`, the decorator's, it is Triton's. `fixed` arguments help to name it.
        `spelled` has names for variables that are not to keep their own.
        """
        title = title or written.name
        language = "gluon" if is_gluon(written) else "triton"
        function = self.define(
            title, parameters, body, constexprs, lists, spelled, language
        )
        for identifier, other in self.emitted.items():
            if other.name == title and same(
                _undocumented(other), _undocumented(function)
            ):
                if not same(
                    other, function
                ):  # each put its own values in the docstring
                    unfilled = [it for it in written.body if is_docstring(it)]
                    other.body = unfilled + _undocumented(other).body
                return identifier
        identifier = self.notes.fresh(title)
        vars(function)["written"] = written
        self.emitted[identifier] = function
        self._constants[identifier] = constant_words(fixed or {})
        return identifier

    def define(
        self,
        title: str,
        parameters: Sequence[str],
        body: Body,
        constexprs: Collection[str] = (),
        lists: Mapping[str, Collection[str]] | None = None,
        spelled: Mapping[str, str] | None = None,
        language: str = "triton",
    ) -> ast.FunctionDef:
        used = [it for statement in body.statements for it in mentions(statement)]
        variables = [it for it in [*parameters, *used] if it not in self.emitted]
        names = variable_names(
            variables, self.notes.views, body.overlaps, spelled or {}
        )
        typed = [names[it] + ": tl.constexpr" * (it in constexprs) for it in parameters]
        (function,) = ast.parse(f"def _({', '.join(typed)}): ...").body
        assert isinstance(function, ast.FunctionDef)
        statements = named(body.statements, names)
        texts = [it for it in statements if not isinstance(it, Note) and not code([it])]
        function.name = title
        function.body = texts + [it for it in statements if it not in texts]
        if lists is not None:
            if "_" in names.values():
                part_blanks(function)
            kept = {
                k: [names[it] for it in parameters if it in v] for k, v in lists.items()
            }
            options = ", ".join(f"{key}={it}" for key, it in kept.items() if it)
            function.decorator_list = [
                expression(f"{language}.jit({options})".removesuffix("()"))
            ]
        return function

    def finished(self, host: ast.FunctionDef) -> list[ast.FunctionDef]:
        """`host` and, before it, the functions that it reaches, under their last names."""
        reached: set[str] = set()
        waiting = [host]
        while waiting:
            new = set(mentions(waiting.pop())) & self.emitted.keys() - reached
            reached |= new
            waiting += [self.emitted[it] for it in new]
        functions = {k: it for k, it in self.emitted.items() if k in reached} | {
            "launch": host
        }
        taken = {"launch", "tl", "triton", *HOST_HELPERS}
        names = {"launch": "launch"}
        wanted = titles(functions, self._constants)
        for identifier in list(functions)[:-1]:
            callers = [it for it in functions.values() if identifier in mentions(it)]
            if any(map(launches, callers)):  # those will see the variables of `host`
                callers.append(host)
            hidden = {it for caller in callers for it in mentions(caller)}
            hidden |= {it.arg for caller in callers for it in caller.args.args}
            title = wanted[identifier]
            if title in hidden:  # as in `parts = parts(...)`
                title = f"find_{title}"
            names[identifier] = unused(title, taken | hidden)
            taken.add(names[identifier])
        for identifier, function in functions.items():
            function.name = names[identifier]
            if not names.keys().isdisjoint(mentions(function)):
                function.body = named(function.body, names)
        return [_forgetful(it) for it in functions.values()]


def _undocumented(function: ast.FunctionDef) -> ast.FunctionDef:
    result = copy.copy(function)
    result.body = [it for it in function.body if not is_docstring(it)]
    return result


def _forgetful(function: ast.FunctionDef) -> ast.FunctionDef:
    vars(function).pop("mentions", None)
    return function


def undefined(variable: str, statements: Sequence[ast.stmt]) -> TemplateFault:
    nodes = (it for statement in statements for it in ast.walk(statement))
    lines = [
        getattr(it, "lineno", 0) for it in nodes if getattr(it, "id", "") == variable
    ]
    spelled = spelling(variable)
    return TemplateFault(
        f"{spelled!r} is undefined", spelled, max(lines[:1], default=0)
    )


def hints(parameters: Sequence[str], scope: Scope) -> list[ast.stmt]:
    """Triton finds multiples of 16 itself. Smaller ones it has to be shown."""
    found: list[ast.stmt] = []
    for it in parameters:
        limit = scope.limits.get(it)
        if isinstance(limit, MultipleOf) and 1 < (n := limit.n & -limit.n) < 16:
            found.append(assign(it, expression(f"{it} // {n} * {n}")))
    return found and [
        Note("# These divide exactly, which keeps accesses wide."),
        *found,
    ]
