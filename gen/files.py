"""Replacing a file in one step."""

import os
import tempfile
from pathlib import Path


def write_file(path: Path, data: bytes) -> None:
    """Replace one file in one step, keeping its permissions and any link to it."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kernfit-", dir=path.parent) as folder:
        staged = Path(folder) / path.name
        staged.write_bytes(data)
        if path.exists():
            staged.chmod(path.stat().st_mode)
        os.replace(staged, path)
