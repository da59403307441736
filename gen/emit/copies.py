"""The files that go into a package as they are: the runtime, models' and families' modules."""

import ast
import functools
from pathlib import Path

from kernfit.config.reader import Config
from kernfit.errors import UserError, quoted, suggest
from kernfit.family.loading import MODELS, SHARED, Source
from kernfit.family.modules import Import, copied_modules, package_imports, read_module
from kernfit.templates._models.known import MODULES

# Beside the families, in every package.
_ALWAYS = ("_samples", "_shared", "compat", "nn", "ops")


def runtime_files() -> dict[str, str]:
    return {
        it.relative_to(SHARED.parent).as_posix(): read_module(it)[0]
        for it in sorted(SHARED.rglob("*.py"))
    }


def model_files(config: Config) -> dict[str, str]:
    """`accelerate`, with the kinds of layer whose families the package has."""
    held = {"_shared", *(it.name for it in config.variants)}
    files: dict[str, str] = {}
    for root in ("__init__", "replacing", "calls", "probe", *sorted(MODULES)):
        modules, needs = _with_siblings(root)
        if needs <= held:
            files |= {f"_models/{it}.py": _model_module(it)[0] for it in modules}
    return files


@functools.cache
def _model_module(name: str) -> tuple[str, list[ast.ImportFrom]]:
    text, tree = read_module(MODELS / f"{name}.py")
    return text, [it for it in tree.body if isinstance(it, ast.ImportFrom)]


def _with_siblings(root: str) -> tuple[list[str], set[str]]:
    """A module of `_models` with those that it imports, and the folders that they need."""
    modules, needs = [root], set()
    for name in modules:  # which grows on the way
        for it in _model_module(name)[1]:
            first = str(it.module).partition(".")[0]
            if it.level == 2:
                needs.add(first)
            elif it.level == 1 and first not in modules:
                modules.append(first)
    return modules, needs


def family_files(source: Source, config: Config) -> dict[str, str]:
    """A family's plain modules. Refuses one that imports a family that is not there."""
    for it in package_imports(source):
        _check(it, config)
    return {
        f"{source.name}/{it.name}": read_module(it)[0] for it in copied_modules(source)
    }


def _check(wanted: Import, config: Config) -> None:
    name, known = wanted.parts[0], [it.name for it in config.sources]
    if wanted.optional or name in (*_ALWAYS, *known) or _is_users(config.out / name):
        return
    families = [it.name for it in config.sources if not it.is_backward]
    raise UserError(
        f"{wanted.place}: there is no family {quoted(name)} to import; "
        + suggest(name, families)
    )


def _is_users(module: Path) -> bool:
    """Whether the user keeps a module of their own here, among the generated ones."""
    is_folder = any(module.glob("*.py")) and not (module / "table.py").exists()
    return is_folder or module.with_name(f"{module.name}.py").exists()
