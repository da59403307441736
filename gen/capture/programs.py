"""What `kernfit capture` is asked to run: a script, a module or any command."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernfit.errors import UserError


@dataclass(frozen=True)
class Program:
    """`root` is the folder that its imports start from. `stem` names its entries."""

    name: str
    command: Sequence[str]
    root: Path
    stem: str


def find_program(first: Path, arguments: Sequence[str], module: bool) -> Program:
    name = str(first)
    if module:
        command = [sys.executable, "-m", name, *arguments]
        return Program(name, command, Path.cwd(), name.rpartition(".")[2])
    if _is_script(first):
        command = [sys.executable, "--", name, *arguments]
        return Program(name, command, first.resolve().parent, first.stem)
    found = str(first.absolute()) if first.is_file() else shutil.which(name)
    if found is None:
        raise UserError(f"{name}: no such script or command")
    scripts = [it for it in arguments if it.endswith(".py") and os.path.isfile(it)]
    root = Path(scripts[0]).resolve().parent if scripts else Path.cwd()
    return Program(name, [found, *arguments], root, Path([*scripts, name][0]).stem)


def _is_script(path: Path) -> bool:
    """Any file is taken for Python, unless the system can run it as something else."""
    if path.is_dir():
        return (path / "__main__.py").is_file()
    if not path.is_file() or path.suffix == ".py" or not os.access(path, os.X_OK):
        return path.exists()
    with path.open("rb") as file:
        line = file.readline(256)
    if line.startswith(b"#!"):
        return b"python" in line
    return not line.startswith(b"\x7fELF")
