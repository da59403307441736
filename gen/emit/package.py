"""All the files of an output package, as text."""

import ast
import gc
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from kernfit.config.reader import Config
from kernfit.config.records import tuned_knobs
from kernfit.emit.entry_point import SURFACE, missing_op
from kernfit.emit.formatting import formatted
from kernfit.emit.render import render_variant
from kernfit.emit.samples import render_samples
from kernfit.emit.table import render_table
from kernfit.errors import UserError
from kernfit.family import jinja
from kernfit.family.loading import SHARED, Source
from kernfit.moved import RUNTIME
from kernfit.processes import cores

NOT_COPIED = ("__init__.py", "family.py", "reference.py")
Job = Callable[[], str]

_jobs: Sequence[Job] = ()


def build_package(config: Config, warnings: list[str]) -> dict[str, str]:
    """Text by relative path, such that a file comes after those it refers to."""
    files = {
        it.relative_to(SHARED.parent).as_posix(): _copy(it)
        for it in sorted(SHARED.rglob("*.py"))
    }
    jobs: dict[str, Job] = {}
    for source, variants in config.variants.items():
        files[f"{source.name}/__init__.py"] = f'"""Kernels for {source.name}."""\n'
        files |= {f"{source.name}/{it.name}": _copy(it) for it in _modules(source)}
        files |= missing_op(source) | _forwarders(source)
        named = {it.name: it for it in variants}
        tuned = tuned_knobs(config.path.parent, source, named, warnings)
        modules: dict[str, dict[str, str]] = {}
        for name, variant in named.items():
            jobs[f"{source.name}/{name}.py"] = partial(render_variant, variant)
            shared: dict[str, str] = {}  # cards with the same knobs share a file
            for architecture, knobs in tuned.get(name, {}).items():
                module = shared.setdefault(repr(knobs), f"{name}__{architecture}")
                modules.setdefault(name, {})[architecture] = module
                jobs[f"{source.name}/{module}.py"] = partial(
                    render_variant, variant, knobs
                )
        jobs[f"{source.name}/table.py"] = partial(
            render_table, source, variants, modules
        )
    jobs["_samples.py"] = partial(render_samples, config)
    jobs |= _surface([it for it in config.variants if not it.is_backward])
    for path in sorted(files.keys() & jobs.keys()):
        raise UserError(f"a family's own file has the name of a generated one: {path}")
    return files | dict(zip(jobs, _in_parallel(list(jobs.values())), strict=True))


def _copy(path: Path) -> str:
    """A broken module must not replace one that works."""
    try:
        text = path.read_text("utf-8-sig")
        ast.parse(text)
    except SyntaxError as problem:
        raise UserError(f"{path}:{problem.lineno}: {problem.msg}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8; save the file as UTF-8") from None
    return text


def _modules(source: Source) -> list[Path]:
    files = [] if source.is_backward else sorted(source.folder.glob("*.py"))
    return [it for it in files if it.name not in NOT_COPIED]


def _forwarders(source: Source) -> dict[str, str]:
    """Modules of the runtime under their first names, if a family imports them so."""
    wanted = set()
    for path in _modules(source):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.ImportFrom("_shared", names, 2):
                    wanted |= {it.name for it in names}
                case ast.ImportFrom(str(module), _, 2) if module.startswith("_shared."):
                    wanted.add(module.removeprefix("_shared."))
    return {
        f"_shared/{it}.py": f"from .{RUNTIME[it]}.{it} import *  # noqa: F403\n"
        for it in sorted(wanted & RUNTIME.keys())
    }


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
        for path in _modules(source):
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
    gc.freeze()
    gc.set_threshold(50_000)  # syntax trees are many small objects, and no cycles


def _run(index: int) -> str:
    return _jobs[index]()


def _in_parallel(jobs: Sequence[Job]) -> list[str]:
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
