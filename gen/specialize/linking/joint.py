"""The outer names of a kernel that several launches share.

What all of them fix alike is folded. The rest is a parameter, of which the kernel knows
what holds for each launch. So every launch gets the same text, with its own arguments.
"""

import ast
import functools
import string
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from kernfit.specialize.algebra import chain, factors
from kernfit.specialize.kinds import dtypes
from kernfit.specialize.kinds.dtypes import NUMBERS, POINTER, TRUTHS
from kernfit.specialize.kinds.kind import Geometry, Kind, either
from kernfit.specialize.kinds.spelling import argument, having, kind_of
from kernfit.specialize.linking.closure import as_argument, variables_in
from kernfit.specialize.linking.kin import Launch, Peers
from kernfit.specialize.nodes import MARK, const, is_const, name, renamed, spelling

JOINT = f"{MARK}joint"
# The value at this launch, and then at each of its peers. None where there is no such name.
Values = Sequence[ast.expr | None]


class JointClosure:
    """As `Closure`. Only the peers decide, among which this launch is once more."""

    index_type = None  # generic variants have 64-bit offsets

    def __init__(self, own: Launch, peers: Peers, steady: Collection[str]) -> None:
        self.launches, self.flags = [own, *peers.launches], peers.flags
        self.values: dict[str, ast.expr] = {}
        self.constexprs: set[str] = set()
        self._parameters: dict[Hashable, ast.expr] = {}
        self._seen: dict[str, ast.expr | None] = {}
        for it in steady:
            self.lookup(it, steady=True)

    def lookup(self, identifier: str, steady: bool = False) -> ast.expr | None:
        if identifier not in self._seen:
            values = [it.lookup(identifier) for it in self.launches]
            if identifier in self.flags:
                values = [it or const(False) for it in values]
            if any(values):
                pairs = zip(values, self.launches, strict=True)
                values = [it or launch.default(identifier) for it, launch in pairs]
            self._seen[identifier] = (
                self._joined(identifier, values, self._is_constexpr(identifier), steady)
                if any(values)
                else None
            )
        return self._seen[identifier]

    def passed(self, title: str, value: ast.expr) -> ast.expr:
        """Arithmetic on parameters, for Python to compute."""
        if is_const(value):
            return argument(value.value)
        if (key := ast.dump(value)) not in self._parameters:
            variable = self._variable(title, renamed(value, self.values))
            kind = as_argument(kind_of(value).shaped(()), False)
            self._parameters[key] = having(name(variable), kind)
        return self._parameters[key]

    def _is_constexpr(self, identifier: str) -> bool:
        interfaces = [it.interface for it in self.launches]
        declaring = [it for it in interfaces if identifier in it.names] or interfaces
        return any(it.is_constexpr(identifier) for it in declaring)

    def _joined(
        self, title: str, values: Values, constexpr: bool, steady: bool = False
    ) -> ast.expr:
        given = [it for it in values[1:] if it]
        kind = functools.reduce(either, map(kind_of, given))
        pointer = any(kind_of(it).types == {POINTER} for it in given)
        constexpr = not pointer and (constexpr or not kind.types & NUMBERS)
        if is_const(first := given[0]) and len(set(map(ast.dump, given))) == 1:
            if constexpr or repr(first.value) != "-0.0":
                return first if constexpr else argument(first.value)

        # A launch that lacks a tensor may have the size that its strides are made of.
        if all(spelling(getattr(it, "id", "")) == title for it in given):
            pairs = zip(values, self.launches, strict=True)
            values = [it or launch.lookup(title) for it, launch in pairs]
            given = [it for it in values[1:] if it]
            kind = functools.reduce(either, map(kind_of, given))
        key = title, constexpr, *(it and ast.dump(it) for it in values[1:])
        if key in self._parameters:
            return self._parameters[key]

        variable = self._variable(title, values[0] or _placeholder(kind))
        if constexpr:
            self.constexprs.add(variable)
            # What is known of other values may name the variable of `launch`.
            names = {getattr(it, "id", variable) for it in given}
            text = names.pop() if len(names) == 1 else variable
            types = kind.types & dtypes.CONSTEXPR
            kind = replace(kind.shaped(()), types=types, text=text)
        elif pointer:
            kind = self._pointer(title, values)
        else:
            kind = as_argument(kind.shaped(()), steady)
            names = {spelling(it) for value in given for it in variables_in(value)}
            if all(map(self._is_constexpr, names)):
                kind = replace(kind, constexpr=self._joined(title, values, True))
        self._parameters[key] = having(name(variable), kind)
        return self._parameters[key]

    def _variable(self, title: str, value: ast.expr) -> str:
        variable = title + JOINT
        while variable in self.values:
            variable += "'"
        self.values[variable] = value
        return variable

    def _pointer(self, title: str, values: Values) -> Kind:
        """A launch may give None for it, as where an optional tensor is absent."""
        kinds = [kind_of(it) if it and not is_const(it) else None for it in values]
        kind = functools.reduce(either, filter(None, kinds[1:]))
        if not all(it.inputs for it in kinds[1:] if it):  # some family may write it
            kind = replace(kind, inputs=frozenset())
        tensors = [it.tensor if it else None for it in kinds]
        shapes = [it.sizes for it in tensors[1:] if it]
        if len(set(map(len, shapes))) != 1:
            return replace(kind, tensor=None)
        sizes = [
            it[0] if len(set(it)) == 1 else None for it in zip(*shapes, strict=True)
        ]
        strides = [
            self._stride(
                f"{title}_stride_{i}", [it.strides[i] if it else None for it in tensors]
            )
            for i in range(len(sizes))
        ]
        return replace(kind, tensor=Geometry(tuple(sizes), tuple(strides)))

    def _stride(self, title: str, values: Values) -> ast.expr:
        """A product of the same names stays one."""
        products = [it and factors(it) for it in values]
        spelled = {
            (tuple(spelling(getattr(it, "id", "")) for it in product[0]), product[1])
            for product in products[1:]
            if product
        }
        if len(spelled) == 1:
            ((titles, n),) = spelled
            if all(titles):
                parts = [
                    self._joined(
                        it,
                        [each and each[0][i] for each in products],
                        self._is_constexpr(it),
                    )
                    for i, it in enumerate(titles)
                ]
                return chain(parts, n)
        declared = (spelling(getattr(it, "id", "")) for it in values[1:])
        prefix = title.rstrip(string.digits)
        title = next((it for it in declared if it.startswith(prefix)), title)
        return self._joined(title, values, False)


def _placeholder(kind: Kind) -> ast.expr:
    """For a launch that lacks the name, and so runs nothing that uses it."""
    return const(False if kind.types <= TRUTHS else 0 if kind.whole else None)
