"""Reads a user's files within limits, so that a wrong one is refused at once."""

import json
import re
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, AnyStr

from kernfit.errors import UserError, quoted

MOST_BYTES = 16 * 2**20
MOST_LEVELS = 64
_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_KEY}\.){{{MOST_LEVELS}}}")


def read_bytes(path: Path) -> bytes:
    """A pipe or a device has no size to ask for, so this reads up to the limit."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise UserError(
            f"{path}: larger than the limit of {MOST_BYTES >> 20} MiB; is it the right file?"
        )
    return data


def read_source(path: Path) -> str:
    """A template or a Python module, with its lines ended as Python's are."""
    try:
        return re.sub(r"\r\n?", "\n", read_bytes(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8; save the file as UTF-8") from None


def read_json(path: Path) -> Any:
    data = read_bytes(path)
    try:
        return _parsed(json.loads, data, path)
    except json.JSONDecodeError as problem:
        line = problem.doc.split("\n")[problem.lineno - 1].strip()
        cause = f"{problem}: {quoted(line)}{conflict_hint(problem.doc)}"
        cause = cause if problem.doc.strip() else "the file is empty"
    except ValueError as problem:
        cause = str(problem)
    raise UserError(f"{path}: not valid JSON: {cause}")


def conflict_hint(text: str) -> str:
    """To end a message about a file that does not parse."""
    marker = re.search(r"(?m)^<{7,}(?: |\r?$)", text)
    line = marker and text.count("\n", 0, marker.start()) + 1
    return f"; resolve the merge conflict that starts on line {line}" if marker else ""


def parse_toml(text: str, path: Path) -> Any:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _DEEP_KEY.search(text):
        raise _too_deep(path)
    return _parsed(tomllib.loads, text, path)


def _parsed(parse: Callable[[AnyStr], Any], text: AnyStr, path: Path) -> Any:
    try:
        document = parse(text)
    except RecursionError:
        raise _too_deep(path) from None
    level = [document]
    for _ in range(MOST_LEVELS + 1):
        nested = [it for it in level if isinstance(it, dict | list)]
        if not nested:
            return document
        level = [
            value
            for it in nested
            for value in (it.values() if isinstance(it, dict) else it)
        ]
    raise _too_deep(path)


def too_deep_for_python(path: Path) -> UserError:
    """For code, which has no limit of ours: an unrolled sum nests as deep as it is long."""
    return UserError(
        f"{path}: nested too deeply to read within Python's limit of "
        f"{sys.getrecursionlimit()} calls"
    )


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path}: nested deeper than the limit of {MOST_LEVELS} levels")
