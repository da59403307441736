"""Checks the source's types and imports, under the names that it is installed as.

mypy and import-linter take a module's name from its path and know nothing of
`package-dir`. So they get a tree of links laid out like an installed kernfit, and mypy's
messages get the real paths back. Arguments go to mypy.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TREE = Path("build/typecheck")
SCRIPTS = ("benchmarks", "examples", "tools")


def sources() -> dict[Path, Path]:
    """Each file to check, by its place in the tree."""
    settings = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
    places = {
        Path(folder): Path(*package.split("."))
        for package, folder in settings["tool"]["setuptools"]["package-dir"].items()
    }
    places |= {Path(it): Path(it) for it in SCRIPTS}
    # An example's own families import the runtime as the built-in ones do.
    places |= dict.fromkeys(
        Path("examples").rglob("templates"), Path("kernfit/templates")
    )
    found = {
        path: place / path.relative_to(folder)
        for folder, place in places.items()
        for path in sorted(folder.rglob("*.py"))
    }
    return {TREE / place: path for path, place in found.items()}


def main() -> int:
    os.chdir(ROOT)
    shutil.rmtree(TREE, ignore_errors=True)
    files = sources()
    for link, path in files.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *sys.argv[1:], *files],
        env=os.environ | {"MYPYPATH": str(TREE)},
        stdout=subprocess.PIPE,
        text=True,
    )
    linked = re.compile(rf"{TREE}/[^:\s\"]+")
    print(
        linked.sub(lambda it: str(files.get(Path(it[0]), it[0])), done.stdout), end=""
    )
    return done.returncode or check_imports()


def check_imports() -> int:
    """Against the contracts in pyproject.toml."""
    script = "from importlinter.cli import lint_imports_command as run; run()"
    options = ["--no-cache", "--no-logo", str(ROOT / "pyproject.toml")]
    return subprocess.run([sys.executable, "-c", script, *options], cwd=TREE).returncode


if __name__ == "__main__":
    sys.exit(main())
