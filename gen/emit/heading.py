"""The docstring of a variant's module, which says what it assumes."""

import ast
import textwrap
from collections.abc import Mapping

from kernfit.config.spelling import spelled
from kernfit.config.variants import Variant, may_be_given
from kernfit.emit.filling import WIDTH
from kernfit.spec import Input, Value
from kernfit.specialize.nodes import value_of
from kernfit.specialize.scope import Scope


def heading(variant: Variant, scope: Scope, knobs: Mapping[str, Value]) -> str:
    source, assumptions = variant.source, variant.assumptions
    origin = f"Template: {source.folder.name}/{source.template}"
    if variant.generic:
        lines = [f"{source.name} for every valid call.", "", origin, "Assumes nothing."]
        return '"""{}\n"""\n\n'.format("\n".join(lines))

    def listing(values: Mapping[str, object]) -> list[str]:
        items = [
            f"{key}={_escaped(spelled(it))}".replace(" ", "\0")
            for key, it in values.items()
        ]
        wrapped = textwrap.wrap(", ".join(items), WIDTH - 4)
        return [f"    {line}".replace("\0", " ") for line in wrapped]

    lines = [f"{source.name}, specialized.", "", origin, "Assumes:"]
    axes = [*source.spec.axes, "index_bits"]
    lines += listing({it: assumptions[it] for it in axes if it in assumptions})
    for tensor in source.spec.all(Input):
        if may_be_given(tensor, scope):
            sizes = scope.tensors[tensor.name].sizes
            names = [f"{tensor.name}_stride_{it}" for it in tensor.dims]
            strides = [
                "-" if value_of(size) == 1 else str(assumptions.get(it, "any"))
                for it, size in zip(names, sizes, strict=True)
            ]
            aligned = ", aligned" * (f"{tensor.name}_aligned" in assumptions)
            shape = ", ".join(map(ast.unparse, sizes))
            lines.append(
                f"    {tensor.name}: [{shape}], strides ({', '.join(strides)}){aligned}"
            )
    if knobs:
        lines += ["Knobs:", *listing(knobs)]
    return '"""{}\n"""\n\n'.format("\n".join(lines))


def twins_heading(twin: Variant) -> str:
    return f'"""As {twin.name}.py, with 64-bit offsets for larger tensors."""'


def _escaped(text: str) -> str:
    """A flag's value may hold quotes, backslashes and line ends."""
    return text.encode("unicode_escape").decode().replace('"', '\\"')
