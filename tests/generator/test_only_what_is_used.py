"""A variant holds no kernel that it never launches, or that a related one already has."""

import ast
import inspect
import random
from pathlib import Path

import pytest

from kernfit.harness.cases import Case, fitted, is_valid, options
from kernfit.harness.jobs import find_jobs
from kernfit.spec import Size
from kernfit.verify.subject import Subject

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[2]
JOBS = [
    it for it in find_jobs(ROOT / "kernels.toml") if it.shard is None
]  # specialized
SIZES = (1, 2, 5, 16, 64, 100, 300, 1024, 5000, 10000, 16384)


def functions(path):
    return {
        it.name: it
        for it in ast.parse(path.read_text()).body
        if isinstance(it, ast.FunctionDef)
    }


def kernels(host):
    """Those that a host function runs, itself or through the ones it calls."""
    for it in ast.walk(ast.parse(inspect.getsource(host))):
        if isinstance(it, ast.Call) and ast.unparse(it.func) == "plan.run":
            yield host.__globals__[it.args[0].id].fn.__name__
        elif isinstance(it, ast.Call) and it.args and ast.unparse(it.args[0]) == "plan":
            yield from kernels(host.__globals__[it.func.id])


def calls(subject):
    family, assumptions = subject.source.spec, subject.assumptions
    chance = random.Random(0)
    for draw in range(2000):
        values = {}
        for name, axis in family.axes.items():
            if isinstance(axis, Size) and not axis.choices:
                sizes = axis.samples if name == "history" else SIZES
                size = min(chance.choice(sizes), axis.maximum or SIZES[-1])
                values[name] = fitted(axis, size, assumptions)
            else:
                values[name] = chance.choice(options(axis, assumptions))
        if draw % 4 == 3 and "HV" in values:  # few heads, whose sequences are split
            few = (it for it in ("B", "H", "HV", "norm_groups") if it in values)
            values |= {it: fitted(family.axes[it], 1, assumptions) for it in few}
        if draw % 8 == 2 and "HV" in values:  # one long sequence, which is pipelined
            one = dict(B=1, edges=2, T=16384, H=8, HV=chance.choice([32, 64]))
            one |= dict(norm_groups=8) if "norm_groups" in values else {}
            values |= {k: fitted(family.axes[k], one[k], assumptions) for k in one}
        if is_valid(family, values):
            yield Case(values, "dense", draw % 2 * draw)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_some_call_launches_each_kernel(job, monkeypatch):
    subject = Subject(job)
    # Calls are only planned, so they may have Hopper's own kernels. What a plan knows of a
    # GPU is cached, so this one is like no other test's.
    monkeypatch.setattr(subject.package.runtime("gpu"), "INTERPRETED", False)
    module = subject.tuned.get(job.architecture, subject.variant.name)
    left = set(kernels(subject.package.module(f"{job.family}.{module}").launch))
    assert left
    for draw, case in enumerate(calls(subject)):
        # Some kernels are only for where Gluon does not compile.
        gpu = subject.gpu("sm_90", 132, 226 * 1024, 90 if draw % 5 else 0)
        try:
            plan = subject.planner(case)(gpu)
        except (RuntimeError, TypeError, ValueError):  # too large, even on `meta`
            continue
        left -= {it.kernel.fn.__name__ for it in plan.launches}
        if not left:
            break
    assert not left


def whole(name, defined):
    """A function's text, and that of all it calls."""
    used = {it.id for it in ast.walk(defined[name]) if isinstance(it, ast.Name)}
    called = sorted(used & defined.keys() - {name})
    return ast.unparse(defined[name]), [whole(it, defined) for it in called]


def test_a_tuned_module_repeats_no_kernel_of_its_twin():
    paths = sorted(ROOT.glob("generated/*/*__sm_*.py"))
    assert paths
    for path in paths:
        own = functions(path)
        theirs = functions(path.with_stem(path.stem.partition("__")[0]))
        for name in own.keys() & theirs.keys() - {"launch"}:
            assert whole(name, theirs | own) != whole(name, theirs), (path.name, name)


@pytest.mark.parametrize("name", ["generic", "qwen3_5_prefill"])
def test_related_variants_repeat_no_function(name):
    paths = sorted(ROOT.glob(f"generated/*/{name}.py"))
    assert len(paths) >= 4
    homes = {}
    for path in paths:
        tree, own = ast.parse(path.read_text()), functions(path)
        imports = [it for it in tree.body if isinstance(it, ast.ImportFrom)]
        called = {
            *own,
            *(it.asname or it.name for each in imports for it in each.names),
        }
        for it in own.values():
            if called.isdisjoint(getattr(node, "id", "") for node in ast.walk(it)):
                if it.name != "launch":
                    assert homes.setdefault(ast.unparse(it), path) == path, it.name
    assert homes
