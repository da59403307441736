"""Finds families by path: the built-in ones, and those beside a config."""

import importlib.util
import keyword
import re
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from kernfit import templates
from kernfit.errors import UserError
from kernfit.family.conventions import with_conventions
from kernfit.family.expressions import checked, names_in
from kernfit.family.reading import read_bytes
from kernfit.spec import (
    Backward,
    Declaration,
    Derived,
    Dtype,
    Family,
    Flag,
    Given,
    Indices,
    Input,
    Knob,
    Output,
    Size,
    State,
    Switch,
    Tensor,
)
from kernfit.templates._shared.arithmetic import ITEMSIZES

BUILT_IN = Path(templates.__file__).parent
SHARED = BUILT_IN / "_shared"
MODELS = BUILT_IN / "_models"
KERNELS = SHARED / "kernels"
# Modules of every package, names in its `ops`, and top-level keys of a config.
RESERVED = "compat nn ops explain force warmup families format out targets".split()


@dataclass(frozen=True, eq=False)
class Source:
    """A family's declaration, and the folder that it came from."""

    name: str
    folder: Path
    spec: Family
    template: str = "kernels.py.jinja"
    backward: "Source | None" = None

    @property
    def is_backward(self) -> bool:
        return self.name != self.folder.name


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or keyword.iskeyword(name):
        raise UserError(
            f"{name!r} cannot name a family: use up to 40 lower-case letters, digits "
            "and underscores, starting with a letter, and no Python keyword"
        )
    if name in RESERVED or name.endswith("_backward"):
        raise UserError(f"{name!r} cannot name a family: kernfit uses that name itself")


def load_families(project: Path) -> dict[str, Source]:
    """All families by name. One in `project/templates` shadows a built-in one."""
    folders = {
        path.parent.name: path.parent
        for root in (BUILT_IN, project / "templates")
        for path in root.glob("[!_.]*/family.py")
    }
    return {name: _load(folders[name]) for name in sorted(folders)}


def run_file(path: Path) -> ModuleType:
    """Run one of a family's Python files, leaving no cache beside it."""
    spec = importlib.util.spec_from_file_location(
        f"{path.parent.name}_{path.stem}", path
    )
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    source = read_bytes(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        lines = [f":{it.lineno}" for it in frames if it.filename == str(path)]
        kind = type(problem).__name__
        raise UserError(f"{path}{''.join(lines[-1:])}: {kind}: {problem}") from problem
    return module


def _load(folder: Path) -> Source:
    path = folder / "family.py"
    try:
        check_name(folder.name)
    except UserError as problem:
        raise UserError(f"{folder}: {problem}") from None
    module = run_file(path)
    family, gradients = getattr(module, "FAMILY", None), getattr(
        module, "BACKWARD", None
    )
    if not isinstance(family, Family):
        raise UserError(f"{path}: expected FAMILY = kernfit.spec.Family(...)")
    if not isinstance(gradients, Backward | None):
        raise UserError(f"{path}: expected BACKWARD = kernfit.spec.Backward(...)")
    _check(family, path)
    family = with_conventions(checked(family, path))
    backward = None
    if gradients:
        for state in family.all(State):
            if not state.when:
                raise UserError(
                    f"{path}: BACKWARD is of no use, as every call changes "
                    f"{state.name} in place and so has no gradients"
                )
        spec = _backward(family, gradients)
        _check(spec, path)
        spec = checked(spec, path)
        backward = Source(f"{folder.name}_backward", folder, spec, "backward.py.jinja")
    return Source(folder.name, folder, family, backward=backward)


def _backward(family: Family, gradients: Backward) -> Family:
    """The family whose outputs are the gradients of this one's inputs."""
    items: list[Declaration] = []
    forward_only = {it.name for it in family.all(Switch)}
    for it in family.declarations:
        if isinstance(it, Derived) and forward_only & names_in(it.expression):
            forward_only.add(it.name)
        elif not isinstance(it, Output | Knob | Switch):
            items.append(it)
    for index, y in enumerate(family.all(Output)):
        if y.name in gradients.saved:
            items.append(Given(y.name, y.shape, y.dtype, gradients.saved[y.name]))
        if y.public:
            has = f"has_d_{y.name}"
            items.append(Derived(has, f"{y.when} and {has}") if y.when else Switch(has))
            items.append(
                Given(
                    f"d_{y.name}",
                    y.shape,
                    y.dtype,
                    has if index else None,
                    y.name in gradients.strided,
                )
            )
    for x in family.all(Input):
        if not isinstance(x, State) and not family.is_integer(x):
            needs = f"needs_{x.name}"
            items.append(
                Derived(needs, f"{x.when} and {needs}") if x.when else Switch(needs)
            )
            items.append(Output(f"d_{x.name}", x.shape, x.dtype, needs))
    tolerance, relaxed = (
        {key: it * gradients.slack for key, it in limits.items()}
        for limits in (family.tolerance, family.relaxed)
    )
    items += gradients.declarations
    return Family(
        family.doc, items, tolerance, relaxed, family.peripheral, kin=family.kin
    )


def _check(family: Family, path: Path) -> None:
    for stray in set(family.peripheral) - family.axes.keys():
        raise UserError(f"{path}: peripheral names {stray!r}, which is no axis")
    if isinstance(family.independent, str):
        raise UserError(f"{path}: independent is text; expected a list, such as ['B']")
    dims = {dim for it in family.all(Tensor) for dim in it.dims}
    for stray in sorted(set(" ".join(family.independent).split()) - dims):
        raise UserError(f"{path}: independent names {stray!r}, which no tensor has")
    names = [it.name for it in family.declarations if hasattr(it, "name")]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"{path}: {name!r} is declared twice")
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UserError(f"{path}: {name!r} is not a Python name")
    for size in family.all(Size):
        if not (size.samples or size.choices):
            raise UserError(f"{path}: {size.name} has no samples")
    if not family.all(Output) and not family.all(State):
        raise UserError(f"{path}: the family declares no Output")
    for indices in family.all(Indices):
        if len(indices.dims) != 1 or not family.is_integer(indices):
            raise UserError(
                f"{path}: {indices.name} must have one dimension and an integer dtype"
            )
    derived = {
        it.name for it in family.declarations if isinstance(it, Derived | Switch)
    }
    for tensor in family.all(Tensor):
        uses = [(Size, dim) for dim in tensor.dims]
        uses += [(Size, tensor.into)] if isinstance(tensor, Indices) else []
        for kind, name in [*uses, (Dtype, tensor.dtype), (Flag, tensor.when)]:
            fixed = name is None or (kind is Dtype and name in (*ITEMSIZES, "bool"))
            if not (
                fixed
                or name in derived
                or isinstance(family.axes.get(name or ""), kind)
            ):
                raise UserError(
                    f"{path}: {tensor.name} uses {name!r}, "
                    f"which is not declared as a {kind.__name__}"
                )
