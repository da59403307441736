"""The `op.py` of a family that brings none, written from its declaration."""

from pathlib import Path

from kernfit.emit.formatting import formatted
from kernfit.emit.samples import number
from kernfit.errors import UserError
from kernfit.family import jinja
from kernfit.family.loading import Source
from kernfit.spec import Flag, Input, Output, Scalar, State

SURFACE = Path(__file__).with_name("surface")  # templates of the files around kernels


def missing_op(source: Source) -> dict[str, str]:
    """The file by its path in the package, or nothing if the family has its own."""
    if source.is_backward or (source.folder / "op.py").exists():
        return {}
    family = source.spec
    inputs = family.all(Input)
    implied = {name for it in inputs for name in (*it.dims, it.dtype, it.when)}
    flags = [it for it in family.all(Flag) if it.name not in implied]
    for name, axis in family.axes.items():
        if name not in implied and axis not in flags:
            raise _needs_op(source, f"no input gives {name}")
    if not inputs or inputs[0].when:
        raise _needs_op(source, "its first input must be one that every call has")
    outputs = family.all(Output)
    if not any(it.public for it in outputs) and not family.all(State):
        raise _needs_op(source, "no output is public")
    plain = family.doc.isprintable() and not set(family.doc) & set('"\\')
    context = {
        "name": source.name,
        "doc": f'"""{family.doc}"""' if plain else repr(family.doc),
        "inputs": inputs,
        "outputs": outputs,
        "number": number,
        "scalars": family.all(Scalar),
        "flags": [(it.name, _annotation(source, it), repr(it.default)) for it in flags],
    }
    text = jinja.render(SURFACE, "op.py.jinja", context)
    return {f"{source.name}/op.py": formatted(text)}


def _annotation(source: Source, flag: Flag) -> str:
    kinds = {type(it).__name__ for it in flag.choices if it is not None}
    if len(kinds) != 1:
        raise _needs_op(source, f"the choices of {flag.name} are not of one type")
    return kinds.pop() + " | None" * (None in flag.choices)


def _needs_op(source: Source, reason: str) -> UserError:
    return UserError(f"{source.folder}: this family needs an op.py, as {reason}")
