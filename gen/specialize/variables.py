"""Assignments, and what is known of variables where two ways through a function meet."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from kernfit.specialize.access import held
from kernfit.specialize.algebra import factors
from kernfit.specialize.kinds.dtypes import NUMBERS, POINTER
from kernfit.specialize.kinds.kind import Geometry, Kind, either, general, stored
from kernfit.specialize.kinds.spelling import having, kind_of, plain
from kernfit.specialize.nodes import (
    assign,
    is_const,
    mentions,
    name,
    renamed,
    same,
    spelling,
)
from kernfit.specialize.scope import Scope

Statements = list[ast.stmt]


def assignment(target: str, value: ast.expr, scope: Scope) -> Statements:
    variable = target + scope.mark
    if same(value, name(variable)) and kind_of(value) == scope.kinds.get(variable):
        return []
    own = kind_of(value)
    before = declared([target], [own], scope)
    if is_const(value) or isinstance(value, ast.Name) and value.id != variable:
        # In a kernel, a variable makes a tensor of a Python number.
        if not scope.in_kernel or not own.types & NUMBERS:
            scope.bound[target] = value
        elif not is_const(value):
            scope.kinds[variable] = replace(scope.kinds[variable], constexpr=value)
    if same(value, name(variable)):
        return before
    return [*before, assign(variable, plain(value) if scope.in_kernel else value)]


def declared(targets: Sequence[str], kinds: Sequence[Kind], scope: Scope) -> Statements:
    """The variables get values of these kinds. Gives what must come before that."""
    before: Statements = []
    coming = [scope.notes.fresh() for _ in targets]
    for target, kind, place in zip(targets, kinds, coming, strict=True):
        statements, scope.kinds[place] = prepared(target, kind, scope)
        before += statements
    before += released(targets, scope)
    for target, place in zip(targets, coming, strict=True):
        kind = scope.kinds.pop(place)
        if scope.in_kernel:
            kind = stored(kind)
        elif kind.types == {"int"} and kind.monomial is None:
            kind = replace(kind, equals=(1, (place,)))
        scope.kinds[target + scope.mark] = kind
    scope.forget(targets)
    scope.ended -= set(targets)
    return before


def prepared(target: str, kind: Kind, scope: Scope) -> tuple[Statements, Kind]:
    """A tensor keeps no stride that is more than a product: those go into variables."""
    if kind.parts and any(it.tensor for it in kind.parts):
        kind = replace(kind, parts=tuple(replace(it, tensor=None) for it in kind.parts))
    if kind.tensor is None:
        return [], kind
    statements: Statements = []
    strides = list(kind.tensor.strides)
    for i, stride in enumerate(strides):
        if not all(isinstance(it, ast.Name) for it in factors(stride)[0]):
            strides[i] = _fresh(f"{target}_stride_{i}", kind_of(stride), scope)
            statements.append(assign(mentions(strides[i])[0], stride))
    if not statements:
        return [], kind
    return statements, replace(kind, tensor=Geometry(kind.tensor.sizes, tuple(strides)))


def released(targets: Sequence[str], scope: Scope) -> Statements:
    """These are about to change, so a tensor whose strides are made of them gets copies."""
    statements: Statements = []
    changing = {it + scope.mark for it in targets} & scope.kinds.keys()
    copies: dict[str, ast.expr] = {}
    for variable, kind in (
        scope.kinds.items() if changing and not scope.in_kernel else ()
    ):
        if kind.tensor is None:
            continue
        used = {it for stride in kind.tensor.strides for it in mentions(stride)}
        for it in sorted(used & changing - copies.keys()):
            copies[it] = _fresh(spelling(it), scope.kinds[it], scope)
            statements.append(assign(mentions(copies[it])[0], name(it)))
        if used & changing:
            strides = tuple(renamed(it, copies) for it in kind.tensor.strides)
            scope.kinds[variable] = replace(
                kind, tensor=Geometry(kind.tensor.sizes, strides)
            )
    return statements


def _fresh(spelled: str, kind: Kind, scope: Scope) -> ast.expr:
    kind = stored(kind) if scope.in_kernel else kind
    return having(name(scope.notes.fresh(spelled)), kind)


def meet(scope: Scope, ways: Sequence[tuple[Scope, Statements]]) -> None:
    """After two branches. Where a tensor differs, each ends by setting its strides."""
    (a, _), (b, _) = ways
    scope.bound = {k: it for k, it in a.bound.items() if same(it, b.bound.get(k))}
    scope.kinds = a.kinds | b.kinds
    scope.ended = a.ended | b.ended
    for variable in (it for it in a.kinds if it in b.kinds):
        x, y = a.kinds[variable], b.kinds[variable]
        scope.kinds[variable] = kind = either(x, y)
        if x.tensor and y.tensor and _differ(x, y):
            strides = list(x.tensor.strides)
            for i, pair in enumerate(zip(strides, y.tensor.strides, strict=True)):
                if not same(*pair):
                    values = [held(it, scope) for it in pair]
                    title = f"{spelling(variable)}_stride_{i}"
                    strides[i] = _fresh(title, either(*map(kind_of, values)), scope)
                    for (_, body), value in zip(ways, values, strict=True):
                        body.append(assign(mentions(strides[i])[0], plain(value)))
            unknown = (None,) * len(strides)
            scope.kinds[variable] = replace(
                kind, tensor=Geometry(unknown, tuple(strides))
            )


def _differ(x: Kind, y: Kind) -> bool:
    """Whether both are tensors of one rank, with other strides."""
    if x.tensor is None or y.tensor is None:
        return False
    return x.tensor != y.tensor and len(x.tensor.strides) == len(y.tensor.strides)


class Carried:
    """What holds at the top of every trip of a loop, found by widening until it does."""

    def __init__(self, names: Sequence[str], scope: Scope) -> None:
        self.scope, self.before = scope, released(names, scope)
        self.strides: dict[str, list[str]] = {}  # of tensors that the loop exchanges
        scope.forget(names)
        for variable in (it + scope.mark for it in names):
            if variable in scope.kinds:
                scope.kinds[variable] = general(scope.kinds[variable])

    def widen(self, end: Scope) -> bool:
        """Take in the end of a trip, and say whether that changed anything."""
        changed, kinds = False, self.scope.kinds
        for variable, top in kinds.items():
            if (bottom := end.kinds[variable]) is top:
                continue
            if _differ(top, bottom):
                if variable not in self.strides:
                    top = self._hold(variable, top)
                bottom = replace(bottom, tensor=top.tensor)
            merged = general(either(top, bottom))
            changed |= merged != kinds[variable]
            kinds[variable] = merged
        return changed

    def _hold(self, variable: str, kind: Kind) -> Kind:
        assert kind.tensor is not None
        values = [held(it, self.scope) for it in kind.tensor.strides]
        strides = [
            _fresh(f"{spelling(variable)}_stride_{i}", general(kind_of(it)), self.scope)
            for i, it in enumerate(values)
        ]
        self.strides[variable] = names = [mentions(it)[0] for it in strides]
        self.before += map(assign, names, map(plain, values))
        return replace(kind, tensor=Geometry((None,) * len(strides), tuple(strides)))

    def closing(self, end: Scope) -> Statements:
        """What ends a trip: all strides are set at once, as tensors may have swapped."""
        pairs = [
            (ast.Name(target, ast.Store()), plain(held(stride, end)))
            for variable, names in self.strides.items()
            if (tensor := end.kinds[variable].tensor)
            and len(tensor.strides) == len(names)
            for target, stride in zip(names, tensor.strides, strict=True)
            if not same(stride, name(target))
        ]
        if len(pairs) < 2:
            return [ast.Assign([target], value) for target, value in pairs]
        targets, values = map(list, zip(*pairs, strict=True))
        return [
            ast.Assign([ast.Tuple(targets, ast.Store())], ast.Tuple(values, ast.Load()))
        ]

    def leave(self, end: Scope) -> None:
        """What only the loop sets is there afterwards, if it ran."""
        for variable in end.kinds.keys() - self.scope.kinds.keys():
            kind = general(end.kinds[variable])
            self.scope.kinds[variable] = (
                replace(kind, tensor=None) if self.strides else kind
            )


def entered(names: Sequence[str], scope: Scope) -> Statements:
    """A name from outside that a branch or a loop assigns is a variable from the start."""
    return [
        it
        for target in names
        if target + scope.mark not in scope.kinds and (value := scope.lookup(target))
        for it in assignment(target, value, scope)
    ]


def moved(target: str, value: ast.expr, scope: Scope) -> ast.expr:
    """`x = x + n` moves a tensor, and leaves it one."""
    root, kind = value, kind_of(value)
    while isinstance(root, ast.BinOp):
        root = root.left
    old = scope.lookup(target) if kind.types == {POINTER} else None
    if old is None or kind.tensor or not same(root, old) or not kind_of(old).tensor:
        return value
    return having(value, replace(kind, tensor=kind_of(old).tensor))
