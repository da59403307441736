"""All the files of an output package, as text."""

import ast
import gc
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kernfit.config.naming import name_digests
from kernfit.config.reader import Config
from kernfit.config.records import measured_kernels, stale_warning, tuned_knobs
from kernfit.config.variants import Variant, narrow_twin
from kernfit.emit.copies import family_files, model_files, runtime_files
from kernfit.emit.digests import kernels_digest
from kernfit.emit.entry_point import SURFACE, missing_op
from kernfit.emit.formatting import formatted
from kernfit.emit.heading import twins_heading
from kernfit.emit.printing import CHECK
from kernfit.emit.render import render_variant
from kernfit.emit.samples import render_samples
from kernfit.emit.sharing import Module, parsed, shared
from kernfit.emit.table import render_table
from kernfit.emit.writer import is_foreign
from kernfit.errors import UserError
from kernfit.family import jinja
from kernfit.family.loading import Source
from kernfit.family.modules import copied_modules
from kernfit.processes import cores, end_with_parent
from kernfit.spec import Value

T = TypeVar("T")
Knobs = Mapping[str, Value]
Tuned = dict[str, dict[str, str]]  # a module's name, by variant and architecture

_jobs: Sequence[Callable[[], Any]] = ()


def build_package(config: Config, warnings: list[str]) -> dict[str, str]:
    """Text by relative path, such that a file comes after those it refers to."""
    files = _attributes(config.out) | runtime_files()
    modules: dict[str, tuple[Variant, Knobs | None]] = {}
    tuned: dict[Source, Tuned] = {}
    for source, variants in config.variants.items():
        files[f"{source.name}/__init__.py"] = f'"""Kernels for {source.name}."""\n'
        files |= family_files(source, config) | missing_op(source)
        records = tuned_knobs(config.path.parent, source, variants, warnings)
        tuned[source] = {}
        for it in variants:
            modules[f"{it.label}.py"] = it, None
            by_knobs: dict[str, str] = {}  # GPUs with the same knobs share a file
            for architecture, knobs in records.get(it.name, {}).items():
                module = by_knobs.setdefault(repr(knobs), f"{it.name}__{architecture}")
                tuned[source].setdefault(it.name, {})[architecture] = module
                modules[f"{source.name}/{module}.py"] = it, knobs
    files |= model_files(config)

    digests = name_digests(config.select())
    around = {"_samples.py": render_samples(config)}
    for source, variants in config.variants.items():
        checks = _checks((it.title for it in variants), digests)
        table = render_table(source, variants, tuned[source], checks)
        around[f"{source.name}/table.py"] = table
    around |= _surface(config, digests)
    for path in sorted(files.keys() & {*modules, *around}):
        raise UserError(f"a family's own file has the name of a generated one: {path}")

    # Tuned modules import from the others. Nothing in this order depends on the config's.
    paths = sorted(modules, key=lambda it: (modules[it][1] is not None, it))
    done = _in_parallel([partial(_rendered, config, *modules[it]) for it in paths])
    texts = {path: text for path, (text, _, _) in zip(paths, done, strict=True)}
    warnings += dict.fromkeys(it for _, _, said in done for it in said)
    warnings += _stale_records(config, tuned, texts)
    related: dict[tuple[str, str], dict[str, Module]] = {}
    for path, (_, parts, _) in zip(paths, done, strict=True):
        it, tuning = modules[path]
        twin = narrow_twin(it, config.variants[it.source])
        if twin and tuning is None:
            parts = replace(parts, heading=twins_heading(twin))
        related.setdefault((it.title, "" if it.title else it.entry), {})[path] = parts
    for (title, _), group in related.items():
        files.update(shared(group, _checks([title], digests)))
    return files | around


def _rendered(
    config: Config, variant: Variant, knobs: Knobs | None
) -> tuple[str, Module, list[str]]:
    """A module on its own, as text and in parts, and the warnings about it."""
    said: list[str] = []
    text = render_variant(variant, knobs, said, _kin(config, variant))
    return text, parsed(text), said


def _kin(config: Config, variant: Variant) -> list[Source]:
    """The package's families and backward passes whose kernels this variant's serve."""
    kin = variant.source.spec.kin if variant.generic else ""
    found = [it for it in config.variants if kin and it.spec.kin == kin]
    return sorted(found, key=lambda it: it.name)


def _checks(titles: Iterable[str], digests: Mapping[str, str]) -> str:
    names = sorted(set(titles) - {""})
    return "".join(f'{CHECK}("{it}", "{digests[it]}")\n' for it in names)


def _attributes(out: Path) -> dict[str, str]:
    """What tells code hosts that the files are generated, unless the user has their own."""
    if is_foreign(out / ".gitattributes"):
        return {}
    return {".gitattributes": "*.py linguist-generated\n"}


def _stale_records(
    config: Config, tuned: Mapping[Source, Tuned], files: Mapping[str, str]
) -> list[str]:
    """Warnings of records that were measured on other kernels than these files hold."""
    records, jobs = [], []
    for source, variants in config.variants.items():
        for it in measured_kernels(config.path.parent, source, variants):
            twin = tuned[source].get(it.variant, {}).get(it.architecture)
            texts = [files[f"{source.name}/{m}.py"] for m in (it.variant, twin) if m]
            records.append(it)
            jobs.append(partial(kernels_digest, *texts))
    stale: dict[Path, list[str]] = {}
    for it, digest in zip(records, _in_parallel(jobs), strict=True):
        if digest != it.digest:
            stale.setdefault(it.path, []).append(it.variant)
    return [stale_warning(*it) for it in stale.items()]


def _exports(path: Path, default: Sequence[str] = ()) -> list[str]:
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign([ast.Name("__all__")], names):
                return sorted(ast.literal_eval(names))
    if not default:
        raise UserError(f"{path}: expected __all__, a list of the names that it offers")
    return [*default]


def _operations(source: Source) -> list[str]:
    """The family's function, and whatever else its `op.py` lists."""
    path = source.folder / "op.py"
    listed = _exports(path, [source.name]) if path.is_file() else []
    return sorted({source.name, *listed})


def _surface(config: Config, digests: Mapping[str, str]) -> dict[str, str]:
    """`ops`, `nn` and `compat`: what the families offer, gathered."""
    sources = [it for it in config.variants if not it.is_backward]
    gathered: dict[str, dict[str, list[str]]] = {"nn": {}}
    for source in sources:
        for path in copied_modules(source):
            if path.stem == "nn" or path.stem.startswith("compat_"):
                module = path.stem.replace("_", "/", 1)
                gathered.setdefault(module, {})[f"{source.name}.{path.stem}"] = (
                    _exports(path)
                )
    peers = [it.partition("/")[2] for it in gathered if "/" in it]

    def text(template: str, **context: object) -> str:
        return formatted(jinja.render(SURFACE, f"{template}.py.jinja", context))

    files = {
        f"{module}.py": text("gather", module=module, exports=exports)
        for module, exports in gathered.items()
    }
    return files | {
        "compat/__init__.py": text("compat", peers=sorted(peers)),
        "ops.py": text("ops", families={it.name: _operations(it) for it in sources}),
        "__init__.py": text("init", check=CHECK, digests=digests),
    }


def _start() -> None:
    end_with_parent()
    gc.freeze()
    gc.set_threshold(200_000)  # syntax trees are many small objects, and no cycles


def _run(index: int) -> Any:
    return _jobs[index]()


def _in_parallel(jobs: Sequence[Callable[[], T]]) -> list[T]:
    global _jobs
    _jobs = jobs  # forked workers inherit them: families do not pickle
    workers = min(cores(), len(jobs) // 8)
    if workers < 2 or "fork" not in multiprocessing.get_all_start_methods():
        return [_run(index) for index in range(len(jobs))]
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start)
    try:
        return list(pool.map(_run, range(len(jobs)), chunksize=1 + len(jobs) // 200))
    finally:
        pool.shutdown(cancel_futures=True)
