"""What related families launch, so that one text of a kernel can serve them all."""

import ast
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kernfit.specialize.kinds.kind import Kind
from kernfit.specialize.linking.arguments import defaults, operands_of
from kernfit.specialize.linking.closure import Interface
from kernfit.specialize.nodes import TemplateFault, const, is_const, name, same
from kernfit.specialize.scope import Scope
from kernfit.specialize.syntax import is_docstring

Functions = Mapping[str, ast.FunctionDef]


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch of a kernel, with all that the kernel can name."""

    kernel: ast.FunctionDef
    title: str
    host: Scope
    rebound: Mapping[str, ast.expr]
    grid: Kind
    interface: Interface
    functions: Functions

    @property
    def flag(self) -> str:
        """The name that is true in the launches of this family."""
        return f"FOR_{self.interface.family.upper()}"

    def lookup(self, identifier: str) -> ast.expr | None:
        if identifier == self.flag:
            return const(True)
        found = self.rebound.get(identifier) or self.host.lookup(identifier)
        return found or self._defaults.get(identifier)

    @functools.cached_property
    def _defaults(self) -> dict[str, ast.expr]:
        return _operand_defaults(self.kernel)

    def default(self, identifier: str) -> ast.expr | None:
        """What this family's functions take for an operand that the launch lacks."""
        stated = (
            _operand_defaults(it).get(identifier) for it in self.functions.values()
        )
        found = {ast.dump(it): it for it in stated if it}
        if len(found) > 1:
            raise TemplateFault(
                f"functions of one kin give {identifier} other defaults"
            )
        return next(iter(found.values()), None)


def _operand_defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    stated, given = operands_of(function), defaults(function)
    return {k: it for k, it in given.items() if k in stated and is_const(it)}


class Peers:
    """All launches of one kernel."""

    def __init__(self, kernel: ast.FunctionDef, everything: Iterable[Launch]) -> None:
        self.launches = [it for it in everything if same(it.kernel, kernel)]
        self.flags = {it.flag for it in self.launches}
        titles = {it.title for it in self.launches}
        self.title = titles.pop() if len(titles) == 1 else kernel.name
        self._functions: dict[str, ast.FunctionDef | None] = {}

    def function(self, title: str) -> ast.FunctionDef | None:
        """One that the families define differently gets a branch for each."""
        if title not in self._functions:
            forms: dict[str, ast.FunctionDef] = {}
            for it in self.launches:
                if title in it.functions:
                    forms.setdefault(it.flag, it.functions[title])
            self._functions[title] = _branched(forms) if forms else None
        return self._functions[title]


def _branched(forms: Mapping[str, ast.FunctionDef]) -> ast.FunctionDef:
    *others, (_, last) = forms.items()
    if all(same(it, last) for _, it in others):
        return last
    if not all(same(it.args, last.args) for _, it in others):
        raise TemplateFault(f"families of one kin give {last.name} other parameters")
    body = _without_docstring(last)
    for flag, it in reversed(others):
        body = [ast.If(name(flag), _without_docstring(it), body)]
    result = copy.copy(last)
    result.body = [*filter(is_docstring, last.body), *body]
    return result


def _without_docstring(function: ast.FunctionDef) -> list[ast.stmt]:
    return [it for it in function.body if not is_docstring(it)]


def common_order(launches: Sequence[Launch]) -> list[str]:
    """The names of all their interfaces, each after the one that it follows there."""
    order: list[str] = []
    for names in dict.fromkeys(tuple(it.interface.names) for it in launches):
        place = 0
        for it in names:
            if it not in order:
                order.insert(place, it)
            place = order.index(it) + 1
    return order
