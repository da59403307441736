"""What a family's declarations and a variant's assumptions say about each name."""

import ast
import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from kernfit.spec import Derived, Family, Input, Scalar, Size, State, Switch
from kernfit.specialize.fold import fold
from kernfit.specialize.kinds.dtypes import only
from kernfit.specialize.kinds.kind import Kind, either, ranged
from kernfit.specialize.kinds.spelling import having, kind_of
from kernfit.specialize.nodes import expression, literal, mentions, name, same
from kernfit.specialize.scope import Scope
from kernfit.templates._shared.assumptions import Assumption, AtMost, Loose, MultipleOf

parsed = functools.cache(expression)
LARGEST_SIZE, LARGEST_STRIDE = 2**30, 2**31 - 1  # of a call whose offsets are 32-bit


def known_values(family: Family, assumptions: Mapping[str, Assumption]) -> Scope:
    """A scope that binds the fixed axes, and what can be derived from them."""
    scope = Scope(
        bound={
            fact: literal(it)
            for fact, it in assumptions.items()
            if not isinstance(it, Loose)
        },
        tensors={},
        limits={
            fact: it
            for fact, it in assumptions.items()
            if isinstance(it, MultipleOf | AtMost)
        },
        index_bits=32 if "index_bits" in assumptions else 64,
    )
    scope.bound["index_bits"] = literal(scope.index_bits)
    scope.bound["INDEX_TYPE"] = literal(f"int{scope.index_bits}")
    guarded = {it for tensor in family.all(Input) for it in tensor.dims}
    for axis in family.axes.values():
        if axis.name in scope.bound:
            continue
        if axis.choices:
            kind = functools.reduce(
                either, (kind_of(literal(it)) for it in axis.choices)
            )
            scope.kinds[axis.name] = replace(kind, text=axis.name)
        elif isinstance(axis, Size):
            small = scope.index_bits == 32 and axis.name in guarded
            most = min(axis.maximum or math.inf, LARGEST_SIZE if small else math.inf)
            scope.kinds[axis.name] = whole(axis.name, scope, most)
    scope.kinds |= {it.name: Kind(types=only("float")) for it in family.all(Scalar)}
    scope.kinds |= {it.name: ranged(only("bool")) for it in family.all(Switch)}
    in_place = any(
        not it.when or assumptions.get(it.when) is True for it in family.all(State)
    )
    if in_place and Switch("saving") in family.declarations:
        scope.bound["saving"] = literal(False)  # such a call has no gradients
    for derived in family.all(Derived):
        formula = parsed(derived.expression)
        if derived.name in mentions(formula):  # it narrows a switch of its own name
            scope.kinds[derived.name] = ranged(only("bool"))
        value = fold(formula, scope)
        if isinstance(value, ast.Constant | ast.Name) and not same(
            value, name(derived.name)
        ):
            scope.bound[derived.name] = value
        else:
            kind = kind_of(value).shaped(())
            equals = kind.monomial or (1, (derived.name,))
            scope.kinds[derived.name] = replace(
                kind, equals=equals if kind.whole else None, text=derived.name
            )
    return scope


def open_width(scope: Scope, bits: int) -> None:
    """Makes the dtype of offsets a parameter. Launch code still knows `index_bits`."""
    variable = scope.notes.fresh("INDEX")
    kind = either(kind_of(literal("int32")), kind_of(literal("int64")))
    scope.index_type = having(name(variable), replace(kind, text=variable))
    scope.bound |= {"index_bits": literal(bits), "INDEX_TYPE": scope.index_type}


def bits_of(index_type: ast.expr) -> ast.expr:
    bits = ast.Attribute(index_type, "primitive_bitwidth", ast.Load())
    return having(bits, ranged(only("int"), 32, 64, 32))


def whole(identifier: str, scope: Scope, most: float, least: int = 0) -> Kind:
    """A size, or another count."""
    limit, multiple = scope.limits.get(identifier), 1
    if isinstance(limit, AtMost):
        most = min(most, limit.n)
    elif limit:
        least = multiple = limit.n
    return replace(
        ranged(only("int"), least, max(most, least + 1), multiple),
        equals=(1, (identifier,)),
    )


def stride(identifier: str, scope: Scope) -> Kind:
    """It is passed as 0 where its dimension has size 1, whatever is assumed of it."""
    most = LARGEST_STRIDE if scope.index_bits == 32 else math.inf
    return replace(whole(identifier, scope, most), low=0)
