"""Tuning records: `tuning/<architecture>/<family>.json`, beside the config."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernfit.config.variants import Variant
from kernfit.errors import UserError, quoted
from kernfit.family.loading import Source
from kernfit.family.reading import read_json
from kernfit.files import write_file
from kernfit.spec import Knob, Value

FORMAT = 1
Records = dict[str, dict[str, Any]]  # by a variant's key


class Measured(NamedTuple):
    """A record that says which kernels it was measured on."""

    path: Path
    architecture: str
    variant: str
    digest: str


def path_of(project: Path, architecture: str, source: Source) -> Path:
    return project / "tuning" / architecture / f"{source.name}.json"


def read_records(path: Path) -> Records:
    if not path.exists():
        return {}
    document = read_json(path)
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


def record_of(variant: Variant, stored: Records) -> dict[str, Any] | None:
    """`tune` files it under the variant's key. One written by hand may have its name."""
    return stored.get(variant.key) or stored.get(variant.name)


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
        and _is_choice(record["knobs"].get(knob.name, ...), choice)
    }


def _is_choice(value: object, choice: Value) -> bool:
    """JSON has one kind of number, so 64.0 is 64. But true is not 1."""
    return value == choice and isinstance(value, bool) == isinstance(choice, bool)


def tuned_knobs(
    project: Path, source: Source, variants: Sequence[Variant], warnings: list[str]
) -> dict[str, dict[str, dict[str, Value]]]:
    """By variant and architecture. A stale record still applies."""
    found: dict[str, dict[str, dict[str, Value]]] = {}
    for path, variant, record in _applying(project, source, variants):
        knobs = usable_knobs(variant, record)
        if lost := record["knobs"].keys() - knobs.keys() - variant.knobs.keys():
            warnings.append(
                f"{path}: {variant.name}: ignoring {quoted(sorted(lost))}, "
                "not valid as knobs"
            )
        if knobs:
            found.setdefault(variant.name, {})[path.parent.name] = knobs
    return found


def measured_kernels(
    project: Path, source: Source, variants: Sequence[Variant]
) -> list[Measured]:
    """A record without "kernels" does not say, and so is never stale."""
    return [
        Measured(path, path.parent.name, variant.name, record["kernels"])
        for path, variant, record in _applying(project, source, variants)
        if "kernels" in record
    ]


def stale_warning(path: Path, variants: Sequence[str]) -> str:
    return (
        f"{path}: stale for {', '.join(variants)}: the kernels have changed since they "
        "were timed. The knobs still apply; `kernfit tune` renews them"
    )


def _applying(
    project: Path, source: Source, variants: Sequence[Variant]
) -> Iterator[tuple[Path, Variant, dict[str, Any]]]:
    """The records of these variants, for every architecture."""
    for path in sorted(project.glob(f"tuning/*/{source.name}.json")):
        if not re.fullmatch(r"sm_[0-9]+|gfx[0-9a-f]+", path.parent.name):
            raise UserError(
                f"{path.parent}: expected an architecture's name, such as sm_90"
            )
        stored = read_records(path)
        for it in variants:
            if not it.generic and (record := record_of(it, stored)):
                yield path, it, record
