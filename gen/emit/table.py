"""The source of a family's dispatch table."""

import ast
from collections.abc import Mapping, Sequence

from kernfit.config.variants import Variant
from kernfit.emit.formatting import formatted
from kernfit.family.loading import Source
from kernfit.spec import (
    Derived,
    Given,
    Input,
    Offsets,
    Output,
    Rule,
    Size,
    Slots,
    State,
    Tensor,
)
from kernfit.specialize.nodes import expression
from kernfit.templates._shared.arithmetic import ITEMSIZES
from kernfit.templates._shared.assumptions import Loose

FUNCTIONS = ("bit_length", "cdiv", "itemsize", "next_power_of_2")


def render_table(
    source: Source, variants: Sequence[Variant], tuned: Mapping[str, Mapping[str, str]]
) -> str:
    """`tuned` maps a variant's name to its module for each tuned architecture."""
    family = source.spec
    used: set[str] = set()

    def formulas(pairs: Mapping[str, str]) -> str:
        items = (f"{key!r}: {_formula(text, used)}," for key, text in pairs.items())
        return f"{{{''.join(items)}}}"

    def operands(tensors: Sequence[Tensor]) -> str:
        return f"[{''.join(f'{_operand(it)},' for it in tensors)}]"

    rules = [
        f"({it.message!r}, {_formula(it.expression, used)})," for it in family.all(Rule)
    ]
    signature = (
        f"inputs={operands(family.all(Input))}, outputs={operands(family.all(Output))},"
        f"choices={ {it.name: it.choices for it in family.axes.values() if it.choices} },"
        f"maxima={ {it.name: it.maximum for it in family.all(Size) if it.maximum} },"
        f"derived={formulas({it.name: it.expression for it in family.all(Derived)})},"
        f"rules=[{''.join(rules)}],"
    )
    if given := family.all(Given):
        signature += f"given={operands(given)},"
        signature += f"strided={[it.name for it in given if it.strided]},"
    meanings = {
        "offsets": {it.name: it.into for it in family.all(Offsets)},
        "slots": {it.name: it.into for it in family.all(Slots)},
        "states": [it.name for it in family.all(State)],
        "independent": [it.split() for it in family.independent],
    }
    signature += "".join(f"{key}={it}," for key, it in meanings.items() if it)
    kinds = {
        type(it).__name__
        for variant in variants
        for it in variant.assumptions.values()
        if isinstance(it, Loose)
    }
    imports = {
        "arithmetic": used,
        "assumptions": kinds,
        "dispatch.variants": {"Variant"},
        "signature": {"Operand", "Signature"},
    }
    head = "\n".join([
        f'"""The signature of {source.name}, and its variants in dispatch order."""\n',
        *(
            f"from .._shared.{module} import {', '.join(sorted(names))}"
            for module, names in imports.items()
            if names
        ),
        f"\nNAME = {source.name!r}\n",
        f"SIGNATURE = Signature({signature})\n",
    ])  # fmt: skip
    rows = [formatted(_row(it, tuned.get(it.name)), "    ").rstrip() for it in variants]
    return (
        formatted(head)
        + "\nVARIANTS = [\n"
        + "".join(f"{it},\n" for it in rows)
        + "]\n"
    )


def _operand(tensor: Tensor) -> str:
    label = [tensor.label] if isinstance(tensor, Input) and tensor.label else []
    return f"Operand{tensor.name, tensor.dims, tensor.dtype, tensor.when, *label}"


def _row(variant: Variant, tuned: Mapping[str, str] | None) -> str:
    guards = ", ".join(f"{fact!r}: {it!r}" for fact, it in variant.assumptions.items())
    extras = ", generic=True" * variant.generic + ", dispatched=False" * (
        not variant.dispatched
    )
    extras += f", tuned={dict(tuned)}" if tuned else ""
    return f"Variant({variant.name!r}, {{{guards}}}{extras})"


def _formula(text: str, used: set[str]) -> str:
    """An expression over axes as a function of a call."""

    class OfCall(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id in ITEMSIZES:
                return ast.Constant(node.id)
            if node.id in (*FUNCTIONS, "min", "max"):
                used.update({node.id}.intersection(FUNCTIONS))
                return node
            return ast.Attribute(ast.Name("call"), node.id)

    return f"lambda call: {ast.unparse(OfCall().visit(expression(text)))}"
