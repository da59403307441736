"""All the files of an output package, as text."""

import ast
import gc
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from kernfit.config.reader import Config
from kernfit.config.records import measured_kernels, stale_warning, tuned_knobs
from kernfit.emit.copies import family_files, model_files, runtime_files
from kernfit.emit.digests import kernels_digest
from kernfit.emit.entry_point import SURFACE, missing_op
from kernfit.emit.formatting import formatted
from kernfit.emit.render import render_variant
from kernfit.emit.samples import render_samples
from kernfit.emit.table import render_table
from kernfit.emit.twins import without_repeats
from kernfit.errors import UserError
from kernfit.family import jinja
from kernfit.family.loading import Source
from kernfit.family.modules import copied_modules
from kernfit.processes import cores, end_with_parent

Job = Callable[[], str]
Tuned = dict[str, dict[str, str]]  # a module's name, by variant and architecture

_jobs: Sequence[Job] = ()
_said: list[str] = []  # the warnings of the job that this process is doing


def build_package(config: Config, warnings: list[str]) -> dict[str, str]:
    """Text by relative path, such that a file comes after those it refers to."""
    files = runtime_files()
    jobs: dict[str, Job] = {}
    twins: dict[str, str] = {}
    tuned_modules: dict[Source, Tuned] = {}
    for source, variants in config.variants.items():
        files[f"{source.name}/__init__.py"] = f'"""Kernels for {source.name}."""\n'
        files |= family_files(source, config) | missing_op(source)
        named = {it.name: it for it in variants}
        tuned = tuned_knobs(config.path.parent, source, named, warnings)
        modules = tuned_modules[source] = {}
        for name, variant in named.items():
            jobs[f"{source.name}/{name}.py"] = partial(
                render_variant, variant, None, _said
            )
            shared: dict[str, str] = {}  # cards with the same knobs share a file
            for architecture, knobs in tuned.get(name, {}).items():
                module = shared.setdefault(repr(knobs), f"{name}__{architecture}")
                modules.setdefault(name, {})[architecture] = module
                jobs[f"{source.name}/{module}.py"] = partial(
                    render_variant, variant, knobs, _said
                )
                twins[f"{source.name}/{module}.py"] = f"{source.name}/{name}.py"
        jobs[f"{source.name}/table.py"] = partial(
            render_table, source, variants, modules
        )
    files |= model_files(config)
    jobs["_samples.py"] = partial(render_samples, config)
    jobs |= _surface([it for it in config.variants if not it.is_backward])
    for path in sorted(files.keys() & jobs.keys()):
        raise UserError(f"a family's own file has the name of a generated one: {path}")
    found: list[str] = []
    for path, (text, said) in zip(jobs, _in_parallel(list(jobs.values())), strict=True):
        files[path] = text
        found += said
    warnings += [*dict.fromkeys(found), *_stale_records(config, tuned_modules, files)]
    for path, twin in twins.items():
        files[path] = without_repeats(files[path], files[twin], Path(twin).stem)
    return files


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
    for it, (digest, _) in zip(records, _in_parallel(jobs), strict=True):
        if digest != it.digest:
            stale.setdefault(it.path, []).append(it.variant)
    return [stale_warning(*it) for it in stale.items()]


def _exports(path: Path) -> list[str]:
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign([ast.Name("__all__")], names):
                return sorted(ast.literal_eval(names))
    raise UserError(f"{path}: expected __all__, a list of the names that it offers")


def _surface(sources: Sequence[Source]) -> dict[str, Job]:
    """`ops`, `nn` and `compat`: what the families offer, gathered."""
    gathered: dict[str, dict[str, list[str]]] = {"nn": {}}
    for source in sources:
        for path in copied_modules(source):
            if path.stem == "nn" or path.stem.startswith("compat_"):
                module = path.stem.replace("_", "/", 1)
                gathered.setdefault(module, {})[f"{source.name}.{path.stem}"] = (
                    _exports(path)
                )
    peers = [it.partition("/")[2] for it in gathered if "/" in it]

    def job(template: str, **context: object) -> Job:
        return lambda: formatted(jinja.render(SURFACE, f"{template}.py.jinja", context))

    jobs = {
        f"{module}.py": job("gather", module=module, exports=exports)
        for module, exports in gathered.items()
    }
    return jobs | {
        "compat/__init__.py": job("compat", peers=sorted(peers)),
        "ops.py": job("ops", families=[it.name for it in sources]),
        "__init__.py": job("init"),
    }


def _start() -> None:
    end_with_parent()
    gc.freeze()
    gc.set_threshold(50_000)  # syntax trees are many small objects, and no cycles


def _run(index: int) -> tuple[str, list[str]]:
    _said.clear()
    return _jobs[index](), list(_said)


def _in_parallel(jobs: Sequence[Job]) -> list[tuple[str, list[str]]]:
    global _jobs
    _jobs = jobs  # forked workers inherit them: families do not pickle
    workers = min(cores(), len(jobs) // 12)
    if workers < 2 or "fork" not in multiprocessing.get_all_start_methods():
        return [_run(index) for index in range(len(jobs))]
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start)
    try:
        return list(pool.map(_run, range(len(jobs)), chunksize=3))
    finally:
        pool.shutdown(cancel_futures=True)
