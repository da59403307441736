"""From a variant to the source of its module."""

import ast
import textwrap
from collections.abc import Mapping

from kernfit.config.spelling import spelled
from kernfit.config.variants import Variant, known_values, may_be_given, parsed
from kernfit.emit.formatting import WIDTH
from kernfit.emit.printing import module_text
from kernfit.errors import UserError
from kernfit.family import jinja
from kernfit.spec import (
    Derived,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Given,
    Input,
    Knob,
    Scalar,
    Size,
    Switch,
    Tensor,
    Value,
)
from kernfit.specialize import syntax
from kernfit.specialize.algebra import product
from kernfit.specialize.definitions import Interface
from kernfit.specialize.flow import fold_block
from kernfit.specialize.fold import fold
from kernfit.specialize.link import Linker, contiguous
from kernfit.specialize.nodes import (
    ElementType,
    TemplateFault,
    assign,
    const,
    literal,
    name,
    value_of,
)
from kernfit.specialize.scope import Scope, TensorRef
from kernfit.templates._shared.assumptions import Product

# What a specialized variant's heuristics count on; the generic one asks the card.
SHARED_MEMORY = 99 * 1024


def render_variant(variant: Variant, tuned: Mapping[str, Value] | None = None) -> str:
    """The module's text. The config's knobs override the `tuned` ones."""
    source = variant.source
    try:
        scope, statements = host_scope(variant, tuned)
        heading = _docstring(variant, scope)
        text = jinja.render(source.folder, source.template, _context(variant, scope))
        linker = Linker(syntax.parse(text), _interface(variant))
        return heading + module_text(linker.link(scope, statements))
    except SyntaxError as problem:
        line = (problem.text or "").strip()
        place = jinja.locate(source.folder, source.template, line)
        raise UserError(f"{place}: {problem.msg}: {line}") from problem
    except TemplateFault as fault:
        place = jinja.locate(source.folder, source.template, fault.word)
        raise UserError(f"{place}: {fault.message} (in {variant.label})") from fault
    except (ArithmeticError, LookupError, TypeError, ValueError) as problem:
        raise UserError(
            f"{source.folder / source.template}: cannot evaluate an expression for "
            f"{variant.label}: {type(problem).__name__}: {problem}"
        ) from problem


def host_scope(
    variant: Variant, tuned: Mapping[str, Value] | None = None
) -> tuple[Scope, list[ast.stmt]]:
    """All that is fixed, and statements that compute the knobs which are not."""
    family = variant.source.spec
    scope = known_values(family, variant.assumptions)
    for fact, it in variant.assumptions.items():
        if isinstance(it, Product):
            scope.bound[fact] = product(
                [*(fold(name(s), scope) for s in it.sizes), const(it.n)]
            )
    scope.bound["generic"] = const(variant.generic)
    if not variant.generic:
        scope.bound["shared_memory"] = const(SHARED_MEMORY)
    for tensor in family.all(Tensor):
        sizes = tuple(fold(name(dim), scope) for dim in tensor.dims)
        dtype = fold(name(tensor.dtype), scope)
        scope.tensors[tensor.name] = contiguous(tensor.name, sizes, dtype)
        if tensor in _strided(family):
            for dim, size in zip(tensor.dims, sizes, strict=True):
                if value_of(size) == 1 or not may_be_given(tensor, scope):
                    scope.bound[f"{tensor.name}_stride_{dim}"] = const(0)
            strides = tuple(fold(name(it), scope) for it in _strides(tensor))
            scope.tensors[tensor.name] = TensorRef(tensor.name, sizes, strides, dtype)
    chosen = {**(tuned or {}), **variant.knobs}
    statements = [
        assign(
            it.name,
            literal(chosen[it.name]) if it.name in chosen else parsed(it.heuristic),
        )
        for it in family.all(Knob)
    ]
    return scope, fold_block(statements, scope)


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
        [*names, "processors", "shared_memory"],
        constexprs,
        [] if variant.generic else unaligned,
    )


def _docstring(variant: Variant, scope: Scope) -> str:
    source, assumptions = variant.source, variant.assumptions
    origin = f"Template: {source.folder.name}/{source.template}"
    if variant.generic:
        lines = [f"{source.name} for every valid call.", "", origin, "Assumes nothing."]
        return '"""{}\n"""\n\n'.format("\n".join(lines))

    def listing(values: Mapping[str, object]) -> list[str]:
        items = [
            f"{key}={spelled(it)}".replace(" ", "\0") for key, it in values.items()
        ]
        wrapped = textwrap.wrap(", ".join(items), WIDTH - 4)
        return [f"    {line}".replace("\0", " ") for line in wrapped]

    lines = [f"{source.name}, specialized.", "", origin, "Assumes:"]
    axes = [*source.spec.axes, "index_bits"]
    lines += listing({it: assumptions[it] for it in axes if it in assumptions})
    for tensor in source.spec.all(Input):
        if may_be_given(tensor, scope):
            sizes = scope.tensors[tensor.name].sizes
            strides = [
                "-" if value_of(size) == 1 else str(assumptions.get(it, "any"))
                for it, size in zip(_strides(tensor), sizes, strict=True)
            ]
            aligned = ", aligned" * (f"{tensor.name}_aligned" in assumptions)
            shape = ", ".join(map(ast.unparse, sizes))
            lines.append(
                f"    {tensor.name}: [{shape}], strides ({', '.join(strides)}){aligned}"
            )
    if knobs := fixed_knobs(variant, scope):
        lines += ["Knobs:", *listing(knobs)]
    return '"""{}\n"""\n\n'.format("\n".join(lines))
