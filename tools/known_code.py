"""Prints the digests that `templates/_models/known_code.py` lists, of transformers' wheels.

python tools/known_code.py transformers-5.27.1-py3-none-any.whl --only mamba2
"""

import textwrap
import zipfile
from pathlib import Path

import typer

from kernfit.templates._models.architectures import ARCHITECTURES
from kernfit.templates._models.known_code import SHARED_MODULES, digest


def main(wheels: list[Path], only: list[str] | None = None) -> None:
    found = set()
    for wheel in wheels:
        root = zipfile.Path(wheel)
        shared = [root / f"{it.replace('.', '/')}.py" for it in SHARED_MODULES]
        for name in only or ARCHITECTURES:
            own = root / f"transformers/models/{name}/modeling_{name}.py"
            if own.exists():
                found.add(digest(*(it.read_text("utf-8") for it in (own, *shared))))
    print(textwrap.fill(" ".join(sorted(found)), 88))


if __name__ == "__main__":
    typer.run(main)
