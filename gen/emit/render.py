"""From a variant to the source of its module."""

import ast
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from kernfit.config.variants import GENERIC, Variant, known_values, may_be_given
from kernfit.emit.heading import heading
from kernfit.emit.origins import Origins
from kernfit.emit.printing import module_text
from kernfit.errors import UserError
from kernfit.family import jinja
from kernfit.family.loading import Source
from kernfit.family.reading import too_deep_for_python
from kernfit.spec import (
    Derived,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Given,
    Input,
    Knob,
    Output,
    Scalar,
    Size,
    State,
    Switch,
    Tensor,
    Value,
)
from kernfit.specialize import syntax
from kernfit.specialize.algebra import product
from kernfit.specialize.flow import fold_block
from kernfit.specialize.fold import fold
from kernfit.specialize.linking.closure import Interface
from kernfit.specialize.linking.declared import open_width, stride, whole
from kernfit.specialize.linking.heuristics import heuristic_of
from kernfit.specialize.linking.kin import Launch
from kernfit.specialize.linking.link import Linker, contiguous
from kernfit.specialize.nodes import (
    ElementType,
    TemplateFault,
    assign,
    const,
    literal,
    name,
    value_of,
)
from kernfit.specialize.scope import Scope
from kernfit.templates._shared.assumptions import Product

# What a specialized variant's heuristics count on; the generic one asks the GPU.
SHARED_MEMORY = 99 * 1024
OF_THE_GPU = {"processors": 1, "shared_memory": 1}  # at least
OF_THE_GPU |= {"cuda_capability": 0, "gluon_capability": 0}


def render_variant(
    variant: Variant,
    tuned: Mapping[str, Value] | None = None,
    warnings: list[str] | None = None,
    kin: Sequence[Source] = (),
) -> str:
    """The module's text. The config's knobs override the `tuned` ones.

    The kernels of a generic variant also serve those of its `kin`, which includes its own.
    """
    launches = [it for source in kin for it in _generic_launches(source)]
    with _Reading(variant) as reading:
        linker, scope, statements = reading.start(tuned)
        top = heading(variant, scope, fixed_knobs(variant, scope))
        origins = Origins((it.folder, it.template) for it in kin or [variant.source])
        text = module_text(linker.link(scope, statements, launches), origins.comment)
    if warnings is not None:
        warnings += [f"{reading.place(n, '')}: {it}" for n, it in scope.notes.warnings]
    return top + text


@functools.lru_cache(maxsize=32)
def _generic_launches(source: Source) -> list[Launch]:
    with _Reading(Variant(source, GENERIC)) as reading:
        linker, scope, statements = reading.start(None)
        return linker.survey(scope, statements)


class _Reading:
    """Within this, a fault of the variant's template becomes a message with its place."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.source = variant, variant.source
        self.context: dict[str, object] | None = None

    def start(
        self, tuned: Mapping[str, Value] | None
    ) -> tuple[Linker, Scope, list[ast.stmt]]:
        linker, scope, statements = _started(self.variant, tuned)
        self.context = _context(self.variant, scope)
        rendered = jinja.render(self.source.folder, self.source.template, self.context)
        linker.read(syntax.parse(rendered))
        return linker, scope, statements

    def place(self, line: int, word: str) -> str:
        folder, template = self.source.folder, self.source.template
        if self.context is None:
            return str(folder / "family.py")
        exact = jinja.origin(folder, template, self.context, line)
        return exact or jinja.locate(folder, template, word)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, fault: BaseException | None, __: object) -> None:
        if isinstance(fault, RecursionError | MemoryError):  # of the parser's own stack
            path = self.source.folder / self.source.template
            raise too_deep_for_python(path) from None
        if isinstance(fault, SyntaxError):
            line = (fault.text or "").strip()
            where = self.place(fault.lineno or 0, line)
            raise UserError(f"{where}: {fault.msg}: {line}") from fault
        if isinstance(fault, TemplateFault):
            where = (
                f"{fault.file}:{fault.line}"
                if fault.file
                else self.place(fault.line, fault.word)
            )
            label = self.variant.label
            raise UserError(f"{where}: {fault.message} (in {label})") from fault


def host_scope(
    variant: Variant, tuned: Mapping[str, Value] | None = None
) -> tuple[Scope, list[ast.stmt]]:
    """All that is fixed, and statements that compute the knobs which are not."""
    return _started(variant, tuned)[1:]


def _started(
    variant: Variant, tuned: Mapping[str, Value] | None
) -> tuple[Linker, Scope, list[ast.stmt]]:
    scope, linker = _declared(variant), Linker([], _interface(variant))
    linker.start(scope)
    if variant.has_both_widths:
        open_width(scope, 32 if "index_bits" in variant.assumptions else 64)
    chosen = {**(tuned or {}), **variant.knobs}
    statements = [
        assign(
            it.name,
            (
                literal(chosen[it.name])
                if it.name in chosen
                else heuristic_of(it.heuristic)
            ),
        )
        for it in variant.source.spec.all(Knob)
    ]
    return linker, scope, fold_block(statements, scope)


def _declared(variant: Variant) -> Scope:
    family = variant.source.spec
    assumptions = dict(variant.assumptions)
    if variant.has_both_widths:
        assumptions.pop("index_bits", None)
    scope = known_values(family, assumptions)
    for fact, it in variant.assumptions.items():
        if isinstance(it, Product):
            scope.bound[fact] = product(
                [*(fold(name(s), scope) for s in it.sizes), const(it.n)]
            )
    scope.bound["generic"] = const(variant.generic)
    scope.kinds |= {it: whole(it, scope, 2**31 - 1, n) for it, n in OF_THE_GPU.items()}
    if not variant.generic:
        scope.bound["shared_memory"] = const(SHARED_MEMORY)
    strided = _strided(family)
    for tensor in family.all(Tensor):
        sizes = tuple(fold(name(dim), scope) for dim in tensor.dims)
        is_bool = tensor.dtype == "bool"  # which in a template is Python's
        dtype = const(ElementType("int1")) if is_bool else name(tensor.dtype)
        found = contiguous(tensor.name, sizes, fold(dtype, scope))
        if tensor in strided:
            for fact, size in zip(_strides(tensor), sizes, strict=True):
                scope.kinds[fact] = stride(fact, scope)
                if value_of(size) == 1 or not may_be_given(tensor, scope):
                    scope.bound[fact] = const(0)
            strides = tuple(fold(name(it), scope) for it in _strides(tensor))
            aligned = f"{tensor.name}_aligned" in variant.assumptions
            found = replace(found, strides=strides, aligned=aligned)
        scope.tensors[tensor.name] = replace(
            found, writable=isinstance(tensor, Output | State)
        )
    return scope


def fixed_knobs(variant: Variant, scope: Scope) -> dict[str, Value]:
    knobs = [it.name for it in variant.source.spec.all(Knob) if it.choices]
    values = {it: value_of(scope.bound.get(it)) for it in knobs}
    return {it: value for it, value in values.items() if value is not ...}


def _strided(family: Family) -> list[Tensor]:
    return [*family.all(Input), *(it for it in family.all(Given) if it.strided)]


def _strides(tensor: Tensor) -> list[str]:
    return [f"{tensor.name}_stride_{dim}" for dim in tensor.dims]


def _context(variant: Variant, scope: Scope) -> dict[str, object]:
    context: dict[str, object] = {}
    for item in variant.source.spec.declarations:
        if key := getattr(item, "name", None):
            value = value_of(scope.bound.get(key))
            value = value.name if isinstance(value, ElementType) else value
            value = jinja.Number(key, value) if type(value) is int else value
            context[key] = jinja.Symbol(key) if value is ... else value
    return context


def _interface(variant: Variant) -> Interface:
    family = variant.source.spec
    inputs = family.all(Input)
    names = [
        it.name
        for kind in (Tensor, Scalar, Size, Derived, Dtype, Flag, Switch)
        for it in family.declarations
        if isinstance(it, kind)
    ]
    names += [stride for it in _strided(family) for stride in _strides(it)]
    constexprs = {it.name for it in family.axes.values() if it.choices}
    constexprs |= {
        it.name for it in family.all(Derived) if not isinstance(it, DerivedSize)
    }
    constexprs |= {
        it.name for it in family.declarations if isinstance(it, Knob | Switch)
    }
    unaligned = [
        it.name for it in inputs if f"{it.name}_aligned" not in variant.assumptions
    ]
    return Interface(
        [*names, *OF_THE_GPU],
        constexprs | {"generic", "index_bits"},
        [] if variant.generic else unaligned,
        variant.source.folder.name,
    )
