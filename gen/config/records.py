"""Tuning records: `tuning/<architecture>/<family>.json`, beside the config."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernfit.config.variants import Variant
from kernfit.errors import UserError, quoted
from kernfit.family.jinja import template_files
from kernfit.family.loading import Source
from kernfit.files import write_file
from kernfit.spec import Knob, Value

FORMAT = 1
Records = dict[str, dict[str, Any]]  # by variant


@functools.cache
def template_hash(source: Source) -> str:
    digest = hashlib.sha256()
    for path in [source.folder / "family.py", *template_files(source.folder)]:
        digest.update(path.read_text("utf-8-sig").encode())
    return digest.hexdigest()[:16]


def path_of(project: Path, architecture: str, source: Source) -> Path:
    return project / "tuning" / architecture / f"{source.name}.json"


def read_records(path: Path) -> Records:
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes())
    except ValueError as problem:
        raise UserError(f"{path}: not valid JSON: {problem}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if version != FORMAT:
        raise UserError(
            f"{path}: format is {quoted(version)}; this kernfit reads format {FORMAT}"
        )
    records = document.get("variants")
    if not isinstance(records, dict) or not all(
        isinstance(it, dict) and isinstance(it.get("knobs"), dict)
        for it in records.values()
    ):
        raise UserError(f'{path}: expected "variants", each with its "knobs"')
    return records


def save_record(path: Path, variant: str, record: Mapping[str, Any]) -> None:
    document = {
        "format": FORMAT,
        "variants": read_records(path) | {variant: dict(record)},
    }
    write_file(path, f"{json.dumps(document, indent=1, sort_keys=True)}\n".encode())


def usable_knobs(variant: Variant, record: Mapping[str, Any]) -> dict[str, Value]:
    """Those that the family still has and the config leaves open, as it declares them."""
    return {
        knob.name: choice
        for knob in variant.source.spec.all(Knob)
        for choice in knob.choices
        if knob.name not in variant.knobs
        and repr(record["knobs"].get(knob.name, ...)) == repr(choice)
    }


def tuned_knobs(
    project: Path, source: Source, variants: Mapping[str, Variant], warnings: list[str]
) -> dict[str, dict[str, dict[str, Value]]]:
    """By variant and architecture. A stale record is warned of, and still applies."""
    found: dict[str, dict[str, dict[str, Value]]] = {}
    for path in sorted(project.glob(f"tuning/*/{source.name}.json")):
        architecture = path.parent.name
        if not re.fullmatch(r"sm_[0-9]+|gfx[0-9a-f]+", architecture):
            raise UserError(
                f"{path.parent}: expected an architecture's name, such as sm_90"
            )
        stale = []
        for name, record in read_records(path).items():
            if name in variants and not variants[name].generic:
                knobs = usable_knobs(variants[name], record)
                lost = (
                    record["knobs"].keys() - knobs.keys() - variants[name].knobs.keys()
                )
                if lost:
                    warnings.append(
                        f"{path}: {name}: ignoring {quoted(sorted(lost))}, not valid as knobs"
                    )
                if record.get("template") != template_hash(source):
                    stale.append(name)
                if knobs:
                    found.setdefault(name, {})[architecture] = knobs
        if stale:
            warnings.append(
                f"{path}: stale for {', '.join(stale)}: the template has changed. "
                "They still apply; `kernfit tune` renews them"
            )
    return found
