"""The source of a family's dispatch table."""

import ast
from collections.abc import Mapping, Sequence

from kernfit.config.variants import Variant, narrow_twin
from kernfit.emit.filling import UNFORMATTED, filled, filled_item
from kernfit.emit.printing import CHECK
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
    source: Source,
    variants: Sequence[Variant],
    tuned: Mapping[str, Mapping[str, str]],
    checks: str = "",
) -> str:
    """`tuned` maps a variant's name to its module for each tuned architecture.

    `checks` are statements to make when it is imported.
    """
    family = source.spec
    used: set[str] = set()

    formulas = [
        f"{it.name!r}: {_formula(it.expression, used)}" for it in family.all(Derived)
    ]
    rules = [
        f"({it.message!r}, {_formula(it.expression, used)})" for it in family.all(Rule)
    ]
    fields: dict[str, object] = {
        "inputs": _operands(family.all(Input)),
        "outputs": _operands(family.all(Output)),
        "choices": {it.name: it.choices for it in family.axes.values() if it.choices},
        "maxima": {it.name: it.maximum for it in family.all(Size) if it.maximum},
        "derived": f"{{{', '.join(formulas)}}}",
        "rules": f"[{', '.join(rules)}]",
    }
    if given := family.all(Given):
        fields["given"] = _operands(given)
        fields["strided"] = [it.name for it in given if it.strided]
    meanings = {
        "offsets": {it.name: it.into for it in family.all(Offsets)},
        "slots": {it.name: it.into for it in family.all(Slots)},
        "states": [it.name for it in family.all(State)],
        "independent": [it.split() for it in family.independent],
    }
    fields |= {key: it for key, it in meanings.items() if it}
    kinds = {
        type(it).__name__
        for variant in variants
        for it in variant.assumptions.values()
        if isinstance(it, Loose)
    }
    common, guards = _guards(variants)
    imports = {
        "arithmetic": used,
        "assumptions": kinds,
        "dispatch.variants": {"Variant"},
        "signature": {"Operand", "Signature"},
    }
    return "".join([
        f'"""The signature of {source.name}, and its variants in dispatch order."""\n\n',
        UNFORMATTED,
        f"from .. import {CHECK}\n" * bool(checks),
        *(
            f"from .._shared.{module} import {', '.join(sorted(names))}\n"
            for module, names in imports.items()
            if names
        ),
        f"\n{checks}" * bool(checks),
        f'\nNAME = "{source.name}"\n\nSIGNATURE = Signature(\n',
        *(filled_item(f"{key}={it}") for key, it in fields.items()),
        ")\n\n",
        *map(filled, common),
        "\n" * bool(common) + "VARIANTS = [\n",
        *(filled_item(_row(it, guards[it.name], tuned.get(it.name))) for it in variants),
        "]\n",
    ])  # fmt: skip


def _operands(tensors: Sequence[Tensor]) -> str:
    return f"[{', '.join(map(_operand, tensors))}]"


def _operand(tensor: Tensor) -> str:
    label = [tensor.label] if isinstance(tensor, Input) and tensor.label else []
    return f"Operand{tensor.name, tensor.dims, tensor.dtype, tensor.when, *label}"


def _guards(variants: Sequence[Variant]) -> tuple[list[str], dict[str, str]]:
    """Assignments of what twins have in common, and each variant's guards."""
    common, guards = [], {it.name: repr(dict(it.assumptions)) for it in variants}
    for wide in variants:
        if narrow := narrow_twin(wide, variants):
            name = f"GUARDS_{narrow.name}"
            common.append(f"{name} = {guards[wide.name]}")
            guards |= {wide.name: name, narrow.name: f"{name} | {{'index_bits': 32}}"}
    return common, guards


def _row(variant: Variant, guards: str, tuned: Mapping[str, str] | None) -> str:
    extras = ", generic=True" * variant.generic + ", dispatched=False" * (
        not variant.dispatched
    )
    extras += f", tuned={dict(tuned)}" if tuned else ""
    return f"Variant({variant.name!r}, {guards}{extras})"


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
