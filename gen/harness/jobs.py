"""What there is to check. Finding it imports neither torch nor triton."""

import ast
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernfit.config.reader import Config, load_config
from kernfit.config.spelling import lookup
from kernfit.config.variants import GENERIC, Variant
from kernfit.errors import UserError
from kernfit.family.loading import Source
from kernfit.harness.cases import Case, plain_cases
from kernfit.spec import Size
from kernfit.templates._shared import assumptions

cached_config = functools.cache(load_config)


@dataclass(frozen=True)
class Row:
    """A variant in a package's table, and its module for each tuned architecture."""

    variant: Variant
    tuned: dict[str, str]


@dataclass(frozen=True)
class Job:
    """One module of one variant. A generic variant is cut into a job for each case."""

    config: Path
    out: Path
    family: str
    variant: str
    architecture: str = ""
    shard: int | None = None
    runs_violations: bool = False
    target: str = ""
    unlisted: bool = False  # a module that no row of its table names
    once: bool = False  # compile each kernel for one call only

    @property
    def label(self) -> str:
        tuned = f"@{self.architecture}" * bool(self.architecture)
        return f"{self.family}/{self.variant}{tuned}"

    def __str__(self) -> str:
        return self.label + ("" if self.shard is None else f"-{self.shard}")

    def row(self) -> Row:
        config = cached_config(self.config)
        source = next(it for it in config.sources if it.name == self.family)
        return read_table(config, source, self.out)[self.variant]

    def cases(self) -> list[Case]:
        variant = self.row().variant
        cases = _cases(variant.source, tuple(variant.assumptions.items()))
        return cases if self.shard is None else cases[self.shard : self.shard + 1]


@dataclass
class Report:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calls: int = 0
    error: float = 0.0  # the largest, as a share of its tolerance
    guards: int = 0
    shared_memory: int = 0
    spilled: int = 0


@functools.cache
def _cases(
    source: Source, assumed: tuple[tuple[str, assumptions.Assumption], ...]
) -> list[Case]:
    return plain_cases(source.spec, dict(assumed))


def read_table(config: Config, source: Source, out: Path) -> dict[str, Row]:
    """A family's variants on disk.

    A name stands for its assumptions, so where the config has the name, they come from
    there: a guard that the table lost then shows as a failure.
    """
    path = out / source.name / "table.py"
    if not path.is_file():
        raise UserError(f"{path} is missing; run `kernfit gen`")
    declared = {it.name: it for it in config.variants.get(source, [])}
    rows = {}
    for name, guards, tuned in _rows(path, path.stat().st_mtime_ns):
        rows[name] = Row(declared.get(name) or Variant(source, name, guards), tuned)
    return rows


@functools.cache
def _rows(
    path: Path, _: int
) -> list[tuple[str, dict[str, assumptions.Assumption], dict[str, str]]]:
    def value(node: ast.expr) -> assumptions.Assumption:
        if isinstance(node, ast.Call):
            fields = {str(it.arg): ast.literal_eval(it.value) for it in node.keywords}
            return getattr(assumptions, ast.unparse(node.func))(**fields)
        return ast.literal_eval(node)

    def guards(node: ast.expr) -> dict[str, assumptions.Assumption]:
        match node:
            case ast.Name(name):
                return guards(named[name])
            case ast.BinOp(left, ast.BitOr(), right):
                return guards(left) | guards(right)
            case ast.Dict(facts, values):
                pairs = zip(facts, values, strict=True)
                return {ast.literal_eval(fact or ""): value(it) for fact, it in pairs}
        raise ValueError(f"line {node.lineno} has no guards")

    rows, named = [], dict[str, ast.expr]()
    try:
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign([ast.Name(target)], assigned):
                    named[target] = assigned
                case ast.Call(ast.Name("Variant"), [name, given], options):
                    tuned = [
                        ast.literal_eval(it.value)
                        for it in options
                        if it.arg == "tuned"
                    ]
                    rows.append((ast.literal_eval(name), guards(given), dict(*tuned)))
    except (SyntaxError, ValueError, TypeError, AttributeError, KeyError) as problem:
        raise UserError(
            f"{path} is not a dispatch table ({problem}); run `kernfit gen`"
        ) from None
    return rows


def find_jobs(
    config_path: Path, out: Path | None = None, families: Sequence[str] = ()
) -> list[Job]:
    """A job for every variant in the package, so that none can be left out."""
    config = cached_config(config_path)
    out = out or config.out
    sources = {it.name: it for it in config.sources}
    modules = [it for it in sorted(out.glob("*/*.py")) if _is_variant(it)]
    written = sorted({it.parent.name for it in [*out.glob("*/table.py"), *modules]})
    if not written:
        raise UserError(f"{out} holds no generated package; run `kernfit gen`")
    for name in written:
        if name not in sources:
            raise UserError(
                f"{out / name}: no templates for this family, so no reference"
            )
    present = {name: sources[name] for name in written}
    chosen = {lookup(it, present, "family").folder for it in families}

    jobs = []
    for name, source in present.items():
        if chosen and source.folder not in chosen:
            continue
        rows = read_table(config, source, out)
        listed = {*rows, *(it for row in rows.values() for it in row.tuned.values())}
        jobs += [
            Job(config_path, out, name, it.stem, unlisted=True)
            for it in modules
            if it.parent.name == name and it.stem not in listed
        ]
        smallest = min(rows.values(), key=_size, default=None)
        for row in rows.values():
            job = functools.partial(Job, config_path, out, name, row.variant.name)
            if row.variant.name == GENERIC:
                jobs += [job(shard=it) for it in range(len(job().cases()) or 1)]
            else:
                jobs.append(job(runs_violations=row is smallest))
            for architecture in {v: k for k, v in reversed(row.tuned.items())}.values():
                jobs.append(job(architecture))
    return jobs


def _size(row: Row) -> float:
    """Of its calls. A family's smallest variant is the one that runs its violations."""
    variant = row.variant
    sizes = [variant.assumptions.get(it.name) for it in variant.source.spec.all(Size)]
    fixed = math.prod(it for it in sizes if isinstance(it, int))
    return math.inf if variant.generic else fixed


def _is_variant(path: Path) -> bool:
    return b"\ndef launch(" in path.read_bytes()
