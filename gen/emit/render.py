"""From a variant to the source of its module."""

import ast
from collections.abc import Mapping
from dataclasses import replace

from kernfit.config.variants import Variant, known_values, may_be_given
from kernfit.emit.heading import heading
from kernfit.emit.origins import Origins
from kernfit.emit.printing import module_text
from kernfit.errors import UserError
from kernfit.family import jinja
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
from kernfit.specialize.linking.declared import stride, whole
from kernfit.specialize.linking.heuristics import heuristic_of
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
OF_THE_GPU = {"processors": 1, "shared_memory": 1, "cuda_capability": 0}  # at least


def render_variant(
    variant: Variant,
    tuned: Mapping[str, Value] | None = None,
    warnings: list[str] | None = None,
) -> str:
    """The module's text. The config's knobs override the `tuned` ones."""
    source, context = variant.source, None

    def place(line: int, word: str) -> str:
        if context is None:
            return str(source.folder / "family.py")
        exact = jinja.origin(source.folder, source.template, context, line)
        return exact or jinja.locate(source.folder, source.template, word)

    try:
        linker, scope, statements = _started(variant, tuned)
        top = heading(variant, scope, fixed_knobs(variant, scope))
        context = _context(variant, scope)
        rendered = jinja.render(source.folder, source.template, context)
        linker.read(syntax.parse(rendered))
        origins = Origins(source.folder, source.template, rendered)
        text = module_text(linker.link(scope, statements), origins.comment)
    except (RecursionError, MemoryError):  # the latter of the parser's own stack
        raise too_deep_for_python(source.folder / source.template) from None
    except SyntaxError as problem:
        line = (problem.text or "").strip()
        where = place(problem.lineno or 0, line)
        raise UserError(f"{where}: {problem.msg}: {line}") from problem
    except TemplateFault as fault:
        where = (
            f"{fault.file}:{fault.line}"
            if fault.file
            else place(fault.line, fault.word)
        )
        raise UserError(f"{where}: {fault.message} (in {variant.label})") from fault
    if warnings is not None:
        warnings += [f"{place(line, '')}: {it}" for line, it in scope.notes.warnings]
    return top + text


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
    scope = known_values(family, variant.assumptions)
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
        found = contiguous(tensor.name, sizes, fold(name(tensor.dtype), scope))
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
    )
