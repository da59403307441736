"""The names of `launch` as a kernel sees them: as the arguments that Triton is passed."""

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kernfit.specialize.algebra import chain, factors
from kernfit.specialize.kinds import dtypes
from kernfit.specialize.kinds.dtypes import NUMBERS, POINTER
from kernfit.specialize.kinds.kind import Geometry, Kind, of_value
from kernfit.specialize.kinds.spelling import argument, having, kind_of
from kernfit.specialize.linking.declared import bits_of
from kernfit.specialize.nodes import is_const, mentions, name, spelling
from kernfit.specialize.scope import Scope


@dataclass(frozen=True)
class Interface:
    """The names that the runtime offers, in the order that signatures use."""

    names: Sequence[str]
    constexprs: Collection[str]
    unaligned: Collection[str]
    family: str = ""

    def is_constexpr(self, identifier: str) -> bool:
        local = identifier not in self.names
        return identifier in self.constexprs or local and identifier.isupper()


class Closure:
    """Of one launch. `steady` names are those that Triton must not specialize."""

    def __init__(
        self,
        host: Scope,
        rebound: Mapping[str, ast.expr],
        interface: Interface,
        steady: Collection[str],
    ) -> None:
        self.host, self.rebound, self.interface = host, rebound, interface
        self.values: dict[str, ast.expr] = {}  # of parameters that are no variable
        self.constexprs: set[str] = set()
        self._seen: dict[str, ast.expr | None] = {}
        variables = (getattr(self._on_host(it), "id", "") for it in steady)
        self._steady = {*steady, *variables}
        self.index_type = host.index_type and self.passed(
            "INDEX", host.index_type, True
        )

    def _on_host(self, identifier: str) -> ast.expr | None:
        return self.rebound.get(identifier) or self.host.lookup(identifier)

    def lookup(self, identifier: str) -> ast.expr | None:
        if identifier == "index_bits" and self.index_type:
            return bits_of(self.index_type)
        if identifier not in self._seen:
            value = self._on_host(identifier)
            constexpr = self.interface.is_constexpr(identifier)
            self._seen[identifier] = value and self.passed(identifier, value, constexpr)
        return self._seen[identifier]

    def passed(self, title: str, value: ast.expr, constexpr: bool = False) -> ast.expr:
        """A value that Python computes, as a constant or as a parameter."""
        own = kind_of(value)
        pointer = own.types == {POINTER}
        constexpr = not pointer and (constexpr or not own.types & NUMBERS)
        # As a literal, Triton reads -0.0 as 0.0.
        if is_const(value) and (constexpr or repr(value.value) != "-0.0"):
            return value if constexpr else argument(value.value)
        variable = getattr(value, "id", "")
        usual = (
            self.interface.is_constexpr(spelling(variable)) or not own.types & NUMBERS
        )
        if not variable or not pointer and usual != constexpr:
            variable = self.host.notes.fresh(title)
            self.values[variable] = value
        if constexpr:
            kind = replace(
                own.shaped(()), types=own.types & dtypes.CONSTEXPR, text=variable
            )
            # Under the template's name, functions are alike in more kernels.
            if title.isupper() and spelling(variable) != title:
                variable = self.host.notes.fresh(title)
                self.values[variable] = value
            self.constexprs.add(variable)
        elif pointer:
            kind = replace(own, tensor=self._geometry(own.tensor))
        else:
            kind = as_argument(
                own.shaped(()), not self._steady.isdisjoint((variable, title))
            )
            if all(
                self.interface.is_constexpr(spelling(it)) for it in variables_in(value)
            ):
                kind = replace(kind, constexpr=self.passed(title, value, True))
        return having(name(variable), kind)

    def _geometry(self, tensor: Geometry | None) -> Geometry | None:
        def inside(factor: ast.expr) -> ast.expr:
            title = spelling(getattr(factor, "id", "stride"))
            return self.passed(title, factor, self.interface.is_constexpr(title))

        if tensor is None:
            return None
        products = map(factors, tensor.strides)
        strides = (chain([inside(it) for it in parts], n) for parts, n in products)
        return Geometry(tensor.sizes, tuple(strides))


def variables_in(value: ast.expr) -> list[str]:
    """Without the functions that it calls."""
    called = {
        getattr(it.func, "id", "") for it in ast.walk(value) if isinstance(it, ast.Call)
    }
    return [it for it in mentions(value) if it not in called]


def as_argument(own: Kind, steady: bool) -> Kind:
    """A number of Python's, once it is passed to a kernel."""
    widths = {"int32"} if own.low < 2**31 and own.high >= -(2**31) else set()
    widths |= (
        set() if dtypes.fits(own.low, own.high, frozenset({"int32"})) else {"int64"}
    )
    typed = {"int": widths, "float": {"float32"}, "bool": {"int1"}}
    kind = replace(
        own, types=frozenset().union(*(typed.get(it, {it}) for it in own.types))
    )
    if kind.whole:
        least, most = dtypes.limits(kind.types)
        kind = replace(kind, low=max(least, kind.low), high=min(most, kind.high))
    if (
        "int" in own.types
        and own.low <= 1 <= own.high
        and own.multiple == 1
        and not steady
    ):
        kind = replace(kind, as_one=of_value(1))
    return kind
