"""Drops the places of tuples that hold a constant which nothing reads.

A template's function returns all that any variant may need. Where a flag is fixed, some of
that is a stand-in such as `0.0`, which would be passed from function to function in vain.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kernfit.specialize.nodes import callee, is_const, parts

UNTRACED: Hashable = object()  # stands for all values that go or come from elsewhere


@dataclass
class Flow:
    """Tuples that can reach each other's variables, and so must keep one form."""

    made: list[tuple[ast.FunctionDef, ast.Tuple]] = field(default_factory=list)
    unpacked: list[tuple[ast.FunctionDef, ast.Tuple]] = field(default_factory=list)


def drop_unread(functions: Sequence[ast.FunctionDef]) -> None:
    """In place, in Triton's functions. They have their final names."""
    tracer = Tracer(functions)
    flows, reads = tracer.flows(), tracer.reads
    dropped: list[tuple[ast.FunctionDef, str]] = []
    shortened: dict[ast.Tuple, ast.FunctionDef] = {}
    while found := [(it, i) for it in flows for i in _unread(it, tracer)][:1]:
        ((flow, i),) = found
        shortened |= {it: function for function, it in flow.made + flow.unpacked}
        for _, it in flow.unpacked:
            del it.elts[i]
        for function, it in flow.made:
            if isinstance(element := it.elts.pop(i), ast.Name):
                reads[function, element.id] -= 1
                dropped.append((function, element.id))
    for function in set(shortened.values()):
        unread = {k for it, k in dropped if it is function and not reads[it, k]}
        _Tidier(unread, set(shortened)).visit(function)
        for node in ast.walk(function):
            vars(node).pop("mentions", None)


def _unread(flow: Flow, tracer: "Tracer") -> list[int]:
    lengths = {len(it.elts) for _, it in flow.made + flow.unpacked}
    if not flow.made or len(lengths) != 1 or (length := lengths.pop()) < 2:
        return []
    return [
        i
        for i in range(length)
        if not any(tracer.is_read(owner, it.elts[i]) for owner, it in flow.unpacked)
        and all(tracer.is_stand_in(owner, it.elts[i]) for owner, it in flow.made)
    ]


class Tracer:
    """Follows values through variables, arguments and results."""

    def __init__(self, functions: Sequence[ast.FunctionDef]) -> None:
        self.functions = {it.name: it for it in functions if it.decorator_list}
        self.reads: Counter[tuple[ast.FunctionDef, str]] = Counter()
        self._computed: set[tuple[ast.FunctionDef, str]] = set()
        self._leaders: dict[Hashable, Hashable] = {}
        self._made: list[tuple[ast.FunctionDef, ast.Tuple]] = []
        self._unpacked: list[tuple[ast.FunctionDef, ast.Tuple]] = []
        for function in functions:
            self._computed |= {(function, it.arg) for it in function.args.args}
            for statement in function.body:
                self._follow(statement, function)

    def flows(self) -> list[Flow]:
        found: dict[Hashable, Flow] = defaultdict(Flow)
        for function, it in self._made:
            found[self._leader(it)].made.append((function, it))
        for function, it in self._unpacked:
            found[self._leader(it)].unpacked.append((function, it))
        found.pop(self._leader(UNTRACED), None)
        return list(found.values())

    def is_read(self, function: ast.FunctionDef, target: ast.expr) -> bool:
        return not isinstance(target, ast.Name) or self.reads[function, target.id] > 0

    def is_stand_in(self, function: ast.FunctionDef, value: ast.expr) -> bool:
        """A constant, or a variable that is set only to one or from another tuple."""
        if isinstance(value, ast.Name):
            return (function, value.id) not in self._computed
        return is_const(value)

    def _leader(self, item: Hashable) -> Hashable:
        leader = item
        while leader in self._leaders:
            leader = self._leaders[leader]
        if leader != item:
            self._leaders[item] = leader
        return leader

    def _join(self, a: Hashable, b: Hashable) -> None:
        if (a := self._leader(a)) != (b := self._leader(b)):
            follower, leader = (b, a) if a is UNTRACED else (a, b)
            self._leaders[follower] = leader

    def _follow(self, node: ast.AST, function: ast.FunctionDef) -> None:
        match node:
            case ast.Assign([ast.Name(target)], value):
                self._join((function, target), self._value(value, function))
                if not is_const(value):
                    self._computed.add((function, target))
            case ast.Assign([ast.Tuple() as targets], value):
                self._unpacked.append((function, targets))
                self._join(targets, self._value(value, function))
                for it in ast.walk(targets):
                    self._join((function, getattr(it, "id", "")), UNTRACED)
            case ast.Return(ast.expr() as value):
                self._join(function, self._value(value, function))
            case ast.expr():
                self._join(self._value(node, function), UNTRACED)
            case _:
                for it in parts(node):
                    self._follow(it, function)

    def _value(self, node: ast.expr, function: ast.FunctionDef) -> Hashable:
        match node:
            case ast.Name(identifier):
                self.reads[function, identifier] += 1
                if isinstance(node.ctx, ast.Store):  # by a loop, or in place
                    self._computed.add((function, identifier))
                if passed := self.functions.get(identifier):  # for Triton to call
                    for each in [
                        passed,
                        *((passed, it.arg) for it in passed.args.args),
                    ]:
                        self._join(each, UNTRACED)
                return function, identifier
            case ast.IfExp(test, body, other):
                self._follow(test, function)
                self._join(node, self._value(body, function))
                self._join(node, self._value(other, function))
                return node
            case ast.Call() if called := self.functions.get(callee(node)):
                for parameter, it in zip(called.args.args, node.args, strict=True):
                    self._join((called, parameter.arg), self._value(it, function))
                return called
        for part in parts(node):
            self._follow(part, function)
        if isinstance(node, ast.Tuple) and function.decorator_list:
            if not any(isinstance(it, ast.Starred) for it in node.elts):
                self._made.append((function, node))
                return node
        return UNTRACED


class _Tidier(ast.NodeTransformer):
    """Removes what sets the `unread` to constants, and opens tuples that have one place left."""

    def __init__(self, unread: set[str], shortened: set[ast.Tuple]) -> None:
        self.unread, self.shortened = unread, shortened

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        if getattr(node.targets[0], "id", "") in self.unread and is_const(node.value):
            return None
        return self.generic_visit(node)

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        self.generic_visit(node)
        return node.elts[0] if node in self.shortened and len(node.elts) == 1 else node
