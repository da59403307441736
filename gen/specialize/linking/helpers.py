"""Calls of a template's own functions. Each is folded for what its arguments are."""

import ast
import functools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace

from kernfit.specialize.flow import fold_function
from kernfit.specialize.fold import fold
from kernfit.specialize.kinds.kind import (
    Kind,
    either,
    general,
    of_value,
    ranged,
    stored,
)
from kernfit.specialize.kinds.spelling import (
    bare,
    firm,
    having,
    kind_of,
    settled,
    text_of,
)
from kernfit.specialize.linking.arguments import (
    Lookup,
    bind,
    defaults,
    operand,
    operands_of,
)
from kernfit.specialize.linking.definitions import Body, Definitions
from kernfit.specialize.nodes import (
    TemplateFault,
    assigned,
    call,
    callee,
    const,
    effective,
    has_effect,
    integer,
    mentions,
    name,
    renamed,
    spelling,
)
from kernfit.specialize.scope import Scope
from kernfit.specialize.syntax import code, ends, is_docstring

DEEPEST = 24
Arguments = Mapping[str, ast.expr]


@dataclass(frozen=True)
class Folded:
    body: Body
    mark: str
    result: Kind
    has_effect: bool
    fixed: Arguments


class Helpers:
    """For the functions of one launch, or for those that run in Python."""

    def __init__(self, module: Definitions, constexprs: set[str]) -> None:
        self.module, self.constexprs = module, constexprs
        self._folded: dict[Hashable, Folded] = {}
        self._emitted: dict[Hashable, str] = {}
        self._depth = 0

    def call(
        self, function: ast.FunctionDef, node: ast.Call, scope: Scope, outer: Lookup
    ) -> ast.expr:
        """`outer` is what a function sees that states no operands."""
        given = bind(function, node, scope)
        fixed = self._implicit(function, given, scope, outer)
        for key, it in list(given.items()):
            if bare(it) is not None:
                own = kind_of(it)
                fixed[key] = settled(it, own) if len(own.types) == 1 else it
                del (fixed if isinstance(fixed[key], ast.Name) else given)[key]
        folded = precise = self._fold(function, fixed, given, scope, outer)
        if scope.in_kernel and self._is_workaround(function, folded):
            self.module.workarounds.add(function.name)
        elif (inlined := _inlined(folded, given, scope)) is not None:
            return inlined

        # Numbers stay arguments, so that one function serves all its calls.
        stated = operands_of(function)
        numbers = {k: it for k, it in fixed.items() if integer(it) is not None}
        numbers = {
            k: it
            for k, it in numbers.items()
            if k not in stated and (not k.isupper() or _only_indexes(function, k))
        }
        numbers |= {
            k: it
            for k, it in fixed.items()
            if k not in stated and _is_stride(function, k, it)
        }
        is_formula = not scope.in_kernel and not precise.has_effect
        if numbers and scope.in_kernel or is_formula:
            order = [it.arg for it in function.args.args] + stated
            loose = {**numbers, **given}
            effects = [k for k, it in given.items() if has_effect(it)]
            in_turn = effects == sorted(effects, key=order.index)
            keys = order if in_turn else loose
            given = {it: loose[it] for it in keys if it in loose}
            vague = {
                k: _vague(it) if k in numbers or is_formula else it
                for k, it in given.items()
            }
            fixed = {k: it for k, it in fixed.items() if k not in numbers}
            folded = self._fold(function, fixed, vague, scope, outer)
        result = self._called(function, folded, given, scope)
        return settled(
            effective(result) if folded.has_effect else result, precise.result
        )

    def _is_workaround(self, function: ast.FunctionDef, folded: Folded) -> bool:
        """Assembly and bitcasts say nothing of their reason, so they stay by their docstring."""
        match code(folded.body.statements):
            case [ast.Return() as only] if any(map(is_docstring, function.body)):
                return any(
                    callee(it) == "tl.inline_asm_elementwise"
                    or spelling(callee(it)) in self.module.workarounds
                    or (isinstance(it, ast.keyword) and it.arg == "bitcast")
                    for it in ast.walk(only)
                )
        return False

    def _implicit(
        self, function: ast.FunctionDef, given: Arguments, scope: Scope, outer: Lookup
    ) -> dict[str, ast.expr]:
        """The operands and the defaults of a call."""
        found = {
            it: value
            for it in operands_of(function)
            if it not in given
            and (
                value := operand(
                    function, it, scope.outer if scope.in_kernel else scope.lookup
                )
            )
        }
        outside = replace(
            scope, bound={}, kinds={}, tensors={}, outer=outer, own=frozenset()
        )
        missing = {
            k: it for k, it in defaults(function).items() if k not in {*given, *found}
        }
        return found | {key: fold(it, outside) for key, it in missing.items()}

    def _fold(
        self,
        function: ast.FunctionDef,
        fixed: Arguments,
        given: Arguments,
        scope: Scope,
        outer: Lookup,
    ) -> Folded:
        kinds = {k: replace(kind_of(it), text=text_of(it)) for k, it in given.items()}
        values = [(k, ast.dump(it), kind_of(it)) for k, it in fixed.items()]
        key = function, tuple(values), tuple(kinds.items())
        if scope.in_kernel and key in self._folded:
            return self._folded[key]
        if self._depth == DEEPEST:
            raise TemplateFault(f"{function.name} calls itself without end")
        mark, line = scope.notes.fresh(), scope.notes.line
        inner = replace(
            scope, bound=dict(fixed), tensors={}, outer=outer, ended=frozenset()
        )
        inner.truths = {}
        inner.mark, inner.kinds = mark, {k + mark: it for k, it in kinds.items()}
        if stated := operands_of(function):
            changing = assigned(function.body) & given.keys()
            inner.outer = sealed(
                {it: inner.lookup(it) for it in stated if it not in changing}, outer
            )
        self._depth += 1
        try:
            statements = fold_function(function.body, inner)
            body = self.module.close(statements, mark, [it + mark for it in given])
        except TemplateFault as fault:
            fault.file = fault.file or vars(function).get("file")
            raise
        finally:
            self._depth, scope.notes.line = self._depth - 1, line
        effects = any(map(has_effect, body.statements))
        self._folded[key] = Folded(body, mark, _result(body, inner), effects, fixed)
        return self._folded[key]

    def _called(
        self, function: ast.FunctionDef, folded: Folded, given: Arguments, scope: Scope
    ) -> ast.Call:
        body, mark = folded.body, folded.mark
        passed = {
            k + mark: it
            for k, it in given.items()
            if k + mark in body.free or has_effect(it)
        }
        outer = [it for it in body.free if it not in passed]
        strides = _strides_of(passed, outer) if scope.in_kernel else {}
        outer = [it for it in outer if it not in strides]
        outer = [*strides, *sorted(outer, key=self.constexprs.__contains__)]
        if (key := (mark, *passed)) not in self._emitted:
            upper = {
                k
                for k, it in passed.items()
                if spelling(k).isupper() and kind_of(it).is_constexpr
            }
            self._emitted[key] = self.module.emit(
                function,
                [*passed, *outer],
                body,
                self.constexprs | upper if scope.in_kernel else (),
                {} if scope.in_kernel else None,
                folded.fixed,
                spelled=strides,
            )
        return call(self._emitted[key], *passed.values(), *map(name, outer))


def sealed(operands: Mapping[str, ast.expr | None], outer: Lookup) -> Lookup:
    """What a function sees that states its operands."""
    return lambda it: outer(it) if it == "index_bits" else operands.get(it)


def _only_indexes(function: ast.FunctionDef, parameter: str) -> bool:
    """Whether each use is a whole index, where its value decides no more than an address."""
    nodes = [it for statement in function.body for it in ast.walk(statement)]
    indices = [
        it
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple)
        for it in node.slice.elts
    ]
    return all(it in indices for it in nodes if getattr(it, "id", "") == parameter)


def _is_stride(function: ast.FunctionDef, parameter: str, value: ast.expr) -> bool:
    """An int32, as `stride` gives, that only multiplies or stands in a descriptor's list."""
    if kind_of(value).types != {"int32"}:
        return False
    nodes = [it for statement in function.body for it in ast.walk(statement)]
    uses = [it for it in nodes if getattr(it, "id", "") == parameter]
    for node in nodes:
        match node:
            case ast.BinOp(_, ast.Mult(), last) | ast.List([last, ast.Constant(1)]):
                uses = [it for it in uses if it is not last]
    return not uses and parameter.islower()


def _strides_of(passed: Arguments, outer: Collection[str]) -> dict[str, str]:
    """Names for the outer strides of tensors that are passed: `x_stride_1` for `x=q`."""
    others = set(map(spelling, outer))
    names: dict[str, str] = {}
    for parameter, value in passed.items():
        tensor = kind_of(value).tensor
        for dim, stride in enumerate(tensor.strides if tensor else ()):
            variable = getattr(stride, "id", "")
            owner, infix, _ = spelling(variable).partition("_stride_")
            if infix and variable in outer and owner not in others:
                names.setdefault(variable, f"{spelling(parameter)}_stride_{dim}")
    return names


def _vague(argument: ast.expr) -> ast.expr:
    """Stands for any argument of its type."""
    kind = general(kind_of(argument))
    if type(integer(argument)) is int and 0 <= kind_of(argument).low < 2**31:
        kind = ranged(kind.types, 0, 2**31 - 1)
    return having(name("_"), kind)


def _inlined(folded: Folded, given: Arguments, scope: Scope) -> ast.expr | None:
    """A single return, if no argument is then evaluated twice or out of its turn."""
    match code(folded.body.statements):
        case [ast.Return(ast.expr() as value)] if not any(
            map(has_effect, given.values())
        ):
            used = mentions(value)
            for key, it in given.items():
                most = 0 if folded.has_effect else 1
                if used.count(key + folded.mark) > most and not isinstance(
                    it, ast.Name
                ):
                    return None
            value = renamed(value, {key + folded.mark: it for key, it in given.items()})
            if isinstance(value, ast.IfExp) and isinstance(value.test, ast.Name):
                if (truth := scope.truths.get(value.test.id)) is not None:
                    value = value.body if truth else value.orelse
            if (tensor := kind_of(value).tensor) and tensor != folded.result.tensor:
                return None
            return firm(value) if scope.in_kernel else value
    return None


def _result(body: Body, scope: Scope) -> Kind:
    """Without what only means something inside. Triton returns numbers as tensors."""

    def outside(kind: Kind) -> Kind:
        strides = kind.tensor.strides if kind.tensor else ()
        local = {it for stride in strides for it in mentions(stride)} - set(body.free)
        is_own = any(it in body.overlaps or it.endswith(scope.mark) for it in local)
        parts = kind.parts and tuple(map(outside, kind.parts))
        tensor = None if is_own else kind.tensor
        return replace(kind, constexpr=None, parts=parts, tensor=tensor)

    nodes = ast.walk(ast.Module(body.statements, []))
    returns = [it for it in nodes if isinstance(it, ast.Return)]
    kinds = [outside(kind_of(it.value or const(None))) for it in returns]
    if not ends(body.statements):
        kinds.append(of_value(None))
    kind = functools.reduce(either, kinds)
    return stored(kind) if scope.in_kernel else kind
