"""The files that go into a package as they are: the runtime, and families' modules."""

from pathlib import Path

from kernfit.config.reader import Config
from kernfit.errors import UserError, quoted, suggest
from kernfit.family.loading import SHARED, Source
from kernfit.family.modules import Import, copied_modules, package_imports, read_module
from kernfit.moved import RUNTIME

# Beside the families, in every package.
_ALWAYS = ("_samples", "_shared", "compat", "nn", "ops")


def runtime_files() -> dict[str, str]:
    return {
        it.relative_to(SHARED.parent).as_posix(): read_module(it)[0]
        for it in sorted(SHARED.rglob("*.py"))
    }


def family_files(source: Source, config: Config) -> dict[str, str]:
    """Its modules, and those of the runtime that it imports by their first names."""
    files = {
        f"{source.name}/{it.name}": read_module(it)[0] for it in copied_modules(source)
    }
    for it in package_imports(source):
        _check(it, config)
        match it.parts:
            case ["_shared", name, *_] if name in RUNTIME:
                forward = f"from .{RUNTIME[name]}.{name} import *  # noqa: F403\n"
                files[f"_shared/{name}.py"] = forward
    return files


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
