"""Reads `kernels.toml`."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernfit.config.entries import Entry
from kernfit.config.naming import told_apart
from kernfit.config.spelling import lookup, named, whole, word
from kernfit.config.targets import TARGETS
from kernfit.config.variants import (
    GENERIC,
    Variant,
    dispatch_order,
    overflows,
    shadowed,
)
from kernfit.errors import UserError, at, quoted
from kernfit.family.loading import Source, load_families
from kernfit.family.modules import with_dependencies
from kernfit.family.reading import conflict_hint, parse_toml, read_bytes

FORMAT = 1
MOST_VARIANTS = 10_000
SETTINGS = ("families", "format", "out", "targets")


@dataclass(frozen=True)
class Config:
    """`sources` are all known families; `variants` holds those of the package."""

    path: Path
    out: Path
    targets: Sequence[str]
    sources: Sequence[Source]
    variants: Mapping[Source, Sequence[Variant]]
    warnings: Sequence[str]

    def select(self, families: Sequence[str] = ()) -> list[Variant]:
        """The variants of these families, or of all."""
        names = {source.name: source for source in self.variants}
        chosen = {lookup(it, names, "family").folder for it in families}
        return [
            variant
            for source, variants in self.variants.items()
            if not chosen or source.folder in chosen
            for variant in variants
        ]


def read_text(path: Path) -> str:
    """The file's text, however an editor encoded it. Line ends are left alone."""
    try:
        data = read_bytes(path)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file; `kernfit init` writes one") from None
    except OSError as problem:
        raise UserError(f"{path}: {problem.strerror}") from None
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8; save the file as UTF-8") from None


def encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"


def load_config(path: Path) -> Config:
    return parse_config(read_text(path), path)


def parse_config(text: str, path: Path) -> Config:
    text = re.sub(r"\r\n?", "\n", text)
    document = _document(text, path)
    families = load_families(path.parent)
    settings: dict[str, Any] = {}
    entries: list[Entry] = []
    for written, value in document.items():
        with at(str(path)):
            key = named(written, [*families, *SETTINGS], "family or setting")
            if key in settings:
                raise UserError(f"{key} is set twice")
        if key in SETTINGS:
            settings[key] = value
        else:
            entries += _entries(families[key], written, value, text, path)

    with at(str(path)):
        if whole(settings.get("format", FORMAT)) != FORMAT:
            raise UserError(
                f"format is {quoted(settings['format'])}; this kernfit reads format {FORMAT}"
            )
        if (count := sum(it.count for it in entries)) > MOST_VARIANTS:
            largest = max(entries, key=lambda it: it.count)
            raise UserError(
                f"{count:,} variants are requested, and the limit is {MOST_VARIANTS:,}; "
                f"shorten the lists of {largest.place.partition(': ')[2]}"
            )
        if settings.get("families") == []:
            wanted = [it.source.name for it in entries] or list(families)
        else:
            wanted = _names(settings, "families", list(families), list(families))
        targets = _names(settings, "targets", list(TARGETS), ["sm_90"])
        out = _out(settings.get("out", "generated"), path.parent)
    wanted = with_dependencies(wanted, families)
    for entry in entries:
        if entry.source.name not in wanted:
            raise UserError(f"{entry.place}: `families` leaves {entry.source.name} out")

    warnings: list[str] = []
    sources = [
        it for family in families.values() for it in (family, family.backward) if it
    ]
    requested = [variant for entry in entries for variant in entry.variants()]
    variants = {
        source: _ordered(source, requested, warnings)
        for source in sources
        if source.folder.name in wanted
    }
    return Config(path, out, targets, sources, variants, warnings)


def _document(text: str, path: Path) -> dict[str, Any]:
    try:
        document = parse_toml(text, path)
        repr(document)  # fails on a number too long to quote
        return document
    except ValueError as problem:
        match = re.search(r"at line (\d+)", str(problem))
        if not match:
            raise UserError(f"{path}: not valid TOML: {problem}") from None
        line = text.split("\n")[int(match[1]) - 1].strip(" \t")
        hint = conflict_hint(text)
        if "\N{NO-BREAK SPACE}" in line:
            hint = "; replace the no-break space with a plain one"
        elif str(problem).startswith("Invalid value"):
            hint = (
                '; text goes in straight quotes, as in "bf16", and true is lower-case'
            )
        raise UserError(
            f"{path}:{match[1]}: not valid TOML: {problem}: {quoted(line)}{hint}"
        ) from None


def _entries(
    source: Source, key: str, value: Any, text: str, path: Path
) -> list[Entry]:
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(it, dict) for it in tables):
        raise UserError(
            f"{path}: {source.name} is {quoted(value)}; expected [[{source.name}]] tables"
        )
    header = re.compile(rf"""\s*\[\[?\s*["']?{re.escape(key)}["']?\s*\]""")
    lines = [
        f":{n}" for n, line in enumerate(text.split("\n"), 1) if header.match(line)
    ]
    if len(lines) != len(tables):
        lines = [""] * len(tables)
    entries = []
    for number, (table, line) in enumerate(zip(tables, lines, strict=True), 1):
        place = f"{path}{line}: [[{source.name}]] entry {number}"
        for it in table:
            if word(it) in SETTINGS and it not in source.spec.axes:
                raise UserError(
                    f"{place}: {word(it)} is a setting of the whole file; "
                    "move it above the first table"
                )
        entries.append(Entry(source, table, place))
    return entries


def _names(
    settings: Mapping[str, Any], key: str, valid: list[str], default: list[str]
) -> list[str]:
    value = settings.get(key, default)
    table = {word(it).replace("sm_", "sm"): it for it in valid} | {
        it: it for it in valid
    }
    with at(key):
        values = value if isinstance(value, list) else [value]
        if not values:
            raise UserError("the list is empty")
        names = [table.get(word(it)) or named(it, valid, "name") for it in values]
    return list(dict.fromkeys(names))


def _out(value: object, folder: Path) -> Path:
    """The one setting that is a path. It cannot lead out of the config's folder."""
    if isinstance(value, str) and value.isprintable() and value.strip()[:1] != "~":
        out = folder / os.path.normpath(value.strip().replace("\\", "/"))
        if folder.resolve() in out.resolve().parents:
            return out
    raise UserError(
        f"out is {quoted(value)}; expected a folder below the config's own, such as "
        "'generated' (--out can name any other)"
    )


def _check_names(variants: Iterable[Variant]) -> None:
    named: dict[str, Variant] = {}
    for it in variants:
        if (first := named.setdefault(it.name, it)) is not it:
            other = first.entry.partition(": ")[2]
            raise UserError(f"{it.entry}: the name {it.name} is taken by {other}")


def _ordered(
    source: Source, everything: list[Variant], warnings: list[str]
) -> list[Variant]:
    requested = [it for it in everything if it.source is source]
    # An entry may repeat another to add its gradients.
    useful = {it.entry for it in everything if it.source is source.backward}
    found: dict[str, Variant] = {}
    for variant in told_apart(requested):
        first = found.setdefault(variant.key, variant)
        assert first.assumptions == variant.assumptions, variant.label
        if first.entry != variant.entry and variant.entry not in useful:
            warnings.append(f"{variant.entry}: {variant.name} is requested again")
        if variant.dispatched and not first.dispatched:
            found[variant.key] = replace(first, dispatched=True)
    _check_names(found.values())
    variants = dispatch_order([*found.values(), Variant(source, GENERIC)])
    warnings += [
        f"{it.entry}: {it.name} can never win, as its offsets need index_bits = 64"
        for it in variants
        if overflows(it) and not source.is_backward
    ]
    warnings += [
        f"{loser.entry}: {loser.name} can never win, as {winner.name} takes all its calls"
        for loser, winner in shadowed(variants)
    ]
    return variants
