"""Replacing a file in one step, and clearing what a killed run had staged."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"\.kernfit-[0-9a-f]{8}")
_STAGED = re.compile(r"[0-9]+\.(new|old)")


def write_file(path: Path, data: bytes) -> None:
    """Replace one file in one step, keeping its permissions and any link to it."""
    path = path.resolve()
    with staging(path.parent) as folder:
        staged = folder / "0.new"
        staged.write_bytes(data)
        if path.exists():
            staged.chmod(path.stat().st_mode)
        os.replace(staged, path)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[None]:
    """Keep other runs from reading a file to change it, until this one has written it."""
    from filelock import FileLock

    path = path.resolve()
    lock = path.with_name(f".{path.name}.lock")
    with FileLock(lock):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, for files named `<number>.new` or `<number>.old`."""
    parent.mkdir(parents=True, exist_ok=True)
    clear_leftovers(parent)
    folder = parent / f".kernfit-{secrets.token_hex(4)}"
    with _claimed(folder, wait=True):
        folder.mkdir()
        yield folder


def clear_project(config: Path, *packages: Path) -> None:
    """Clear leftovers in packages, and beside the config and the tuning records."""
    files = [config, *config.parent.glob("tuning/*/*.json")]  # which may be links
    folders = {*packages, *config.parent.glob("tuning/*/")}
    for folder in folders | {it.resolve().parent for it in files}:
        clear_leftovers(folder)


def clear_leftovers(parent: Path) -> None:
    """Remove the staging folders here whose runs have died."""
    names = {it.name.removesuffix(".lock") for it in parent.glob(".kernfit-*")}
    for folder in (parent / it for it in names):
        with contextlib.suppress(OSError):  # its run is alive, or it is another user's
            if _is_staging(folder):
                with _claimed(folder, wait=False):
                    pass


def _is_staging(folder: Path) -> bool:
    """A user's folder may have a similar name, but not these files."""
    if folder.is_symlink():
        return False
    files = list(folder.iterdir()) if folder.exists() else []
    if not files:
        return bool(_NAME.fullmatch(folder.name))
    return all(_STAGED.fullmatch(it.name) and it.is_file() for it in files)


@contextlib.contextmanager
def _claimed(folder: Path, wait: bool) -> Iterator[None]:
    """Hold a folder's lock, and remove both in the end.

    The lock lies beside the folder and is taken first, so that a folder whose lock is
    free has no run. The system frees it however a process ends.
    """
    from filelock import FileLock  # slow to import, and most runs stage nothing

    lock = f"{folder}.lock"
    with FileLock(lock, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(lock)
