"""`kernfit verify` passes a sound package, and fails one with a planted fault."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from conftest import ROOT

from kernfit.config.reader import load_config
from kernfit.config.records import path_of, save_record
from kernfit.emit import writer
from kernfit.emit.package import build_package
from kernfit.errors import UserError
from kernfit.harness.jobs import find_jobs
from kernfit.harness.workers import Crash, Pool
from kernfit.verify.checking import check
from kernfit.verify.command import compile_jobs

# Faulty kernels only ever run under the interpreter, in another process.
pytestmark = pytest.mark.host

CONFIG = """
families = ["mul_sum"]
[[mul_sum]]
dtype = "bf16"
batch = "multiple of 2"
terms = 2
rows = 3
cols = 50
"""
NAME = "bf16_batch_x2_terms2_rows3_cols50"
KERNEL, TUNED, TABLE = (f"mul_sum/{it}.py" for it in (NAME, f"{NAME}__sm_90", "table"))

# A file, patterns with their replacements, and what verify must say.
FAULTS = {
    "dropped load mask": (KERNEL, {r", mask=\w+, other=0": ""}, "load out of bounds"),
    "dropped store mask": (KERNEL, {r"(tl\.store\(.*), mask=\w+": r"\1"}, "store"),
    "wrong stride": (KERNEL, {r"\* 300\b": "* 299"}, "result has error"),
    "missing store": (KERNEL, {r"tl\.store\(": "dict.fromkeys(()) and tl.store("}, "never written"),
    "store to an input": (KERNEL, {r"tl\.store\(y \+ \w+ \* 150": "tl.store(x0"}, "store to the input"),
    "two programs, one element": (
        KERNEL,
        {r"tl\.program_id\(0\)": "(tl.program_id(0) // 2)", r"(plan\.run\(\s*\w+,)": r"\1 2 *"},
        "two programs store to one element",
    ),
    "fault in a tuned module": (TUNED, {r"\* 300\b": "* 299"}, "result has error"),
    "lost guard": (TABLE, {r'"x0_stride_cols": 1,': ""}, "lets a call with x0_stride_cols="),
    "lost alignment guard": (TABLE, {r'"x1_aligned": True,': ""}, "x1_aligned=False"),
    "lost width guard": (TABLE, {r'"index_bits": 32': ""}, "index_bits=64"),
    "wide guard": (TABLE, {r'"cols": 50': '"cols": MultipleOf(n=50)'}, "lets a call with cols=100"),
    "wide multiple": (TABLE, {r"MultipleOf\(n=2\)": "MultipleOf(n=1)"}, "lets a call with batch="),
    "wrong dtype": (
        "mul_sum/op.py",
        {r"return y\n": "return y.double().float()\n"},
        "has dtype torch.float32, not torch.bfloat16",
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A package of one specialized variant, tuned for one GPU."""
    path = tmp_path_factory.mktemp("sound") / "kernels.toml"
    path.write_text(CONFIG)
    config = load_config(path)
    source = config.select()[0].source
    record = {"knobs": {"BLOCK": 512}}
    save_record(path_of(path.parent, "sm_90", source), NAME, record)
    writer.apply(writer.compare(build_package(config, []), config.out), config.out)
    return config


@pytest.fixture
def copy(config, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(config.out, tmp_path / "planted", ignore=ignore)


@pytest.fixture(scope="module")
def pool():
    with Pool(1, interpret=True) as pool:
        yield pool


def plant(path, replacements):
    text = path.read_text()
    for pattern, replacement in replacements.items():
        text, count = re.subn(pattern, replacement, text)
        assert count, f"{path.name} has no {pattern}"
    path.write_text(text)


def specialized(config, out):
    return [it for it in find_jobs(config.path, out) if it.shard is None]


def test_a_sound_package_passes(config, copy, pool):
    reports = dict(pool.map(check, specialized(config, copy)))
    assert [it.label for it in reports] == [f"mul_sum/{NAME}", f"mul_sum/{NAME}@sm_90"]
    assert all(it.calls and not it.problems for it in reports.values())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, config, copy, pool):
    file, replacements, words = FAULTS[fault]
    plant(copy / file, replacements)
    plain, tuned = specialized(config, copy)
    job = replace(tuned if file == TUNED else plain, runs_violations=False)
    ((_, report),) = pool.map(check, [job])
    assert any(words in it for it in report.problems), report


def test_a_module_that_no_row_names_fails(config, copy):
    shutil.copy(copy / KERNEL, copy / "mul_sum/stray.py")
    (copy / "mul_sum/notes.py").write_text("TODO = []\n")
    (job,) = (it for it in find_jobs(config.path, copy) if it.unlisted)
    assert job.label == "mul_sum/stray" and "no row" in check(job).problems[0]


def test_a_family_without_its_table_is_refused(config, copy):
    (copy / TABLE).unlink()
    with pytest.raises(UserError, match="table.py is missing"):
        find_jobs(config.path, copy)


def test_a_crash_loses_no_other_job(config, copy, pool):
    plant(copy / KERNEL, {r"import triton\n": "import os, triton\nos._exit(7)\n"})
    jobs = find_jobs(config.path, copy)
    generic = next(it for it in jobs if it.shard == 0)
    crashed, report = dict(pool.map(check, [jobs[0], generic])).values()
    assert crashed == Crash("its process died with status 7")
    assert report.calls and not report.problems


def test_a_tuned_module_is_compiled_for_its_own_architecture(config):
    jobs = compile_jobs(find_jobs(config.path), ["sm_80", "gfx942"], 1)
    assert {it.target for it in jobs if it.architecture} == {"sm_90"}
    plain = [it.target for it in jobs if it.label == f"mul_sum/{NAME}"]
    assert plain == ["sm_80", "gfx942"]


def test_a_sample_for_a_target_has_both_kinds_of_each_family():
    def kinds(jobs):
        return {(it.family, it.shard is None) for it in jobs if not it.architecture}

    jobs = find_jobs(ROOT / "kernels.toml")
    for target in ("sm_80", "gfx942"):
        sample = compile_jobs(jobs, [target], 50)
        assert kinds(sample) == kinds(jobs) and len(sample) < len(jobs) / 3


def test_fewer_cases_leave_out_no_variant():
    jobs = find_jobs(ROOT / "kernels.toml")
    whole, fewer = (compile_jobs(jobs, ["sm_90"], 1, it) for it in (1, 12))
    assert [it for it in whole if not it.shard] == [it for it in fewer if not it.shard]
    assert len(fewer) < len(whole) / 2


def verify(config, out, *options):
    command = [sys.executable, "-m", "kernfit", "verify", "--config", config.path]
    return subprocess.run(
        [*command, "--out", out, *options],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )


def without_gradients(out):
    shutil.rmtree(out / "mul_sum_backward")
    return out


def test_the_command_ends_with_a_table(config, copy):
    done = verify(config, without_gradients(copy), "mul_sum")
    assert done.returncode == 0, done.stdout + done.stderr
    for label in (NAME, f"{NAME}@sm_90", "generic"):
        assert re.search(rf"mul_sum/{label} +interpreter .* ok", done.stdout)
    assert done.stdout.endswith("3 passed, 0 failed\n")
    assert "[1/" in done.stderr


def test_the_command_fails_with_valid_json(config, copy):
    noisy = r'print("noise")\n    tl.store(\1, total * float("nan")'
    plant(without_gradients(copy) / KERNEL, {r"tl\.store\(([^,]*), \w+": noisy})
    done = verify(config, copy, "--json")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert done.returncode == 1 and report["passed"] is False
    (failed,) = (it for it in report["checks"] if not it["passed"])
    assert failed["variant"] == f"mul_sum/{NAME}" and failed["error"] is None
    assert len(report["checks"]) == 3


def test_the_command_compiles_each_module(config, copy):
    plant(
        without_gradients(copy) / TUNED, {r"tl\.arange\(0, \d+\)": "tl.arange(0, 150)"}
    )
    done = verify(config, copy, "--compile-only", "--every", "99", "--json")
    passed = {it["variant"]: it["passed"] for it in json.loads(done.stdout)["checks"]}
    assert done.returncode == 1
    assert passed == {
        f"mul_sum/{NAME}": True,
        f"mul_sum/{NAME}@sm_90": False,
        "mul_sum/generic": True,
    }


def test_a_cluster_that_does_not_compile_fails(config, copy):
    cluster = {r"num_warps=": "num_ctas=2, num_warps="}
    plant(without_gradients(copy) / KERNEL, cluster)
    failing = "if options.get('num_ctas'): raise RuntimeError('no such layout')"
    plant(
        copy / "_shared/private_triton.py",
        {r"(def compile_for\(.*\n)": rf"\1    {failing}\n"},
    )
    done = verify(config, copy, "--compile-only", "--every", "99", "--json")
    (failed,) = (it for it in json.loads(done.stdout)["checks"] if not it["passed"])
    assert failed["variant"] == f"mul_sum/{NAME}"
    assert "no such layout" in failed["problems"][0]


def test_a_call_that_is_too_large_for_its_variant_must_fit_another(config, copy):
    def checked():
        jobs = compile_jobs(specialized(config, copy), ["gfx942"], 1, once=True)
        with Pool(1, interpret=False) as pool:
            ((_, report),) = pool.map(check, jobs[:1])
        return report

    too_many = {r"num_warps=\w+": "num_warps=32"}
    plant(copy / KERNEL, too_many)
    report = checked()
    assert not report.problems
    assert report.notes == ["too large for gfx942: generic steps in"]
    plant(copy / "mul_sum/generic.py", too_many)
    (problem,) = checked().problems
    assert "needs 2048 threads; the GPU has 1024. No variant steps in" in problem


def test_the_command_refuses_a_folder_without_a_package(config, tmp_path):
    done = verify(config, tmp_path)
    assert done.returncode == 2 and "run `kernfit gen`" in done.stderr
