"""Keeps what a user wrote into a generated file, before the file is replaced."""

import itertools
import os
from pathlib import Path

FOLDER = ".edited"


def keep_copy(path: Path, out: Path) -> Path:
    """As `<out>/.edited/<its path>.<number>`, which nothing takes for a module."""
    data, kept = path.read_bytes(), out / FOLDER / path.relative_to(out)
    kept.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        copy = kept.with_name(f"{kept.name}.{number}")
        try:
            with copy.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            break
        except FileExistsError:
            if copy.is_file() and not copy.is_symlink() and copy.read_bytes() == data:
                break
    return copy
