"""Adds entries to a config, leaving what is there as the user wrote it."""

import codecs
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from kernfit.config.reader import FORMAT, Config, encoding_of, parse_config, read_text
from kernfit.config.spelling import word
from kernfit.family.reading import read_bytes
from kernfit.files import write_file

Table = Mapping[tuple[str, ...], Any]  # values by dotted key

STARTER = f"""\
# Each [[family]] table requests specialized variants. Without any, `kernfit gen`
# writes just the generic ones, which serve every call.
#
#   kernfit capture SCRIPT        adds tables for the calls that a script makes
#   kernfit list --axes FAMILY    shows what a table can set

format = {FORMAT}
families = []  # those that have tables below, or all if none has
out = "generated"  # the package's folder, below this file
targets = ["sm_90"]  # what `kernfit verify --compile` compiles for
"""


def current_text(path: Path) -> str:
    """The config's text, or the starter's if there is none yet."""
    return read_text(path) if path.exists() else STARTER


def current_config(path: Path) -> Config:
    return parse_config(current_text(path), path)


def nested(table: Table) -> dict[str, Any]:
    """The entry as a TOML reader would give it."""
    tree: dict[str, Any] = {}
    for (*path, last), value in table.items():
        branch = tree
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return tree


def entry_text(family: str, table: Table) -> str:
    document = tomlkit.document()
    for key, value in table.items():
        document.append(tomlkit.key(key if len(key) > 1 else key[0]), _inline(value))
    return f"[[{family}]]\n{document.as_string()}"


def _inline(value: Any) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value


def append(
    path: Path, entries: Sequence[tuple[str, Table] | tuple[str, Table, str]]
) -> None:
    """Write the config with these entries at its end, unless that would be invalid.

    An entry's third part is a comment for above it. They are added as text, because
    tomlkit moves tables of one name together.
    """
    text = current_text(path)
    newline = match[0] if (match := re.search(r"\r\n?|\n", text)) else "\n"
    for family, table, *comments in entries:
        text = _with_family(text, family, newline)
        # A lone [family] cannot stand beside [[family]], and means the same.
        text = re.sub(rf"(?m)^([ \t]*)(\[[ \t]*{family}[ \t]*\])", r"\1[\2]", text)
        if text and not text.endswith(("\r", "\n")):
            text += newline
        above = "".join(f"# {it}\n" for it in comments if it)
        text += f"\n{above}{entry_text(family, table)}".replace("\n", newline)
    parse_config(text, path)
    before = read_bytes(path) if path.exists() else b""
    if before.startswith(codecs.BOM_UTF16_BE):
        write_file(path, codecs.BOM_UTF16_BE + text.encode("utf-16-be"))
    else:
        write_file(path, text.encode(encoding_of(before)))


def _with_family(text: str, family: str, newline: str) -> str:
    """The text with `families` extended, if it lists some and leaves this one out."""
    headers = [it.start() for it in re.finditer(r"(?<![^\r\n])[ \t]*\[", text)]
    for end in [*headers, len(text)]:
        try:
            settings = tomlkit.parse(re.sub(r"\r\n?", "\n", text[:end]))
        except TOMLKitError:
            continue  # that bracket was inside a value
        for key, value in settings.items():
            names = value if isinstance(value, list) else [value]
            listed = word(key) == "families" and names
            if listed and word(family) not in map(word, names):
                names.append(family)
                if names is not value:
                    settings[key] = [str(it) for it in names]
                return settings.as_string().replace("\n", newline) + text[end:]
        break
    return text
