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
from kernfit.spec import Derived, Dtype, Family, Flag, Output, Size, Tensor
from kernfit.templates._shared.arithmetic import ITEMSIZES

BUILT_IN = Path(templates.__file__).parent
SHARED = BUILT_IN / "_shared"
# Modules of every package, names in its `ops`, and top-level keys of a config.
RESERVED = ("compat", "nn", "ops", "explain", "force", "warmup")
RESERVED += ("families", "format", "out", "targets")  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Source:
    """A family's declaration, and the folder that it came from."""

    name: str
    folder: Path
    spec: Family
    template: str = "kernels.py.jinja"


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or keyword.iskeyword(name):
        raise UserError(
            f"{name!r} cannot name a family: use up to 40 lower-case letters, digits "
            "and underscores, starting with a letter, and no Python keyword"
        )
    if name in RESERVED:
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
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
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
    family = getattr(run_file(path), "FAMILY", None)
    if not isinstance(family, Family):
        raise UserError(f"{path}: expected FAMILY = kernfit.spec.Family(...)")
    _check(family, path)
    return Source(folder.name, folder, family)


def _check(family: Family, path: Path) -> None:
    names = [it.name for it in family.declarations if hasattr(it, "name")]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"{path}: {name!r} is declared twice")
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UserError(f"{path}: {name!r} is not a Python name")
    if not family.all(Output):
        raise UserError(f"{path}: the family declares no Output")
    derived = {it.name for it in family.all(Derived)}
    for tensor in family.all(Tensor):
        uses = [(Size, dim) for dim in tensor.dims]
        for kind, name in [*uses, (Dtype, tensor.dtype), (Flag, tensor.when)]:
            fixed = name is None or (kind is Dtype and name in ITEMSIZES)
            if not (
                fixed
                or name in derived
                or isinstance(family.axes.get(name or ""), kind)
            ):
                raise UserError(
                    f"{path}: {tensor.name} uses {name!r}, "
                    f"which is not declared as a {kind.__name__}"
                )
