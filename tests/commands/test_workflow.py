"""A user's way from a script, or a family of their own, to running kernels."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from conftest import DEVICE, ROOT
from fitting import examples, kernfit, python

from kernfit.config import records
from kernfit.config.reader import load_config
from kernfit.harness.jobs import find_jobs
from kernfit.harness.loading import load_package
from kernfit.verify.checking import check


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(folder):
    """The package, once it is generated and every variant has passed its checks."""
    assert kernfit("gen") == 0
    jobs = find_jobs(folder / "kernels.toml")
    reports = [check(it) for it in jobs]
    assert [problem for it in reports for problem in it.problems] == []
    assert jobs and all(it.calls for it in reports)
    return load_package(folder / "generated").module("ops")


def new_family(name):
    """A project that holds only this family, which keeps it quick."""
    assert kernfit("new", name) == 0


def test_the_documented_script_is_captured_and_then_runs_strictly(tmp_path, capsys):
    blocks = examples("workflow.md")
    script, config = Path("train.py"), Path("kernels.toml")
    script.write_text(blocks["train.py"])
    config.write_text('families = ["linear_attention"]\n')
    assert kernfit("capture", script) == 0
    assert config.read_text().endswith(blocks["kernels.toml"])

    line = capsys.readouterr().out.splitlines()[-1].strip()
    script.write_text(blocks["train.py"].replace("from kernfit import ops", line))
    assert line == "from generated import ops"
    assert kernfit("gen") == 0
    python(script, cwd=tmp_path, KERNFIT_STRICT="1")

    variant = load_config(config).select()[0]
    record = Path("tuning/sm_90/linear_attention.json")
    record.parent.mkdir(parents=True)
    record.write_text(blocks[record.as_posix()].replace("VARIANT", variant.name))
    knobs = records.tuned_knobs(tmp_path, variant.source, [variant], [])
    assert knobs == {variant.name: {"sm_90": {"BLOCK_T": 32, "WARPS": 8}}}


def test_a_new_family_generates_dispatches_verifies_and_captures(tmp_path):
    new_family("affine")
    ops = built(tmp_path)
    x = torch.randn(3, 256, device=DEVICE)
    assert ops.explain("affine", x, x[0]).variant == "fp32_cols256"
    torch.testing.assert_close(ops.affine(x, x[0], scale=2), 2 * x * x[0])
    compiled = torch.compile(ops.affine, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, x[0], scale=2.0), 2 * x * x[0])
    with pytest.raises(TypeError, match="scale is str; expected a number"):
        ops.affine(x, x[0], scale="2")
    with pytest.raises(ValueError, match=r"weight has shape \[5\]"):
        ops.affine(x, x[0, :5])

    Path("use.py").write_text(
        "import torch\nfrom generated import ops\n"
        f"x = torch.ones(2, 40, device={DEVICE!r})[:, :24]\n"
        "ops.affine(x, x[0], x[1])\n"
    )
    assert kernfit("capture", "use.py") == 0
    assert tomllib.loads(Path("kernels.toml").read_text())["affine"][1] == {
        "name": "use",
        **{"dtype": "fp32", "cols": 24, "has_bias": True},
        **{"strides": {"x": {"rows": 40}}, "sample": {"rows": 2}},
    }


def test_the_rmsnorm_example(tmp_path):
    example = ROOT / "examples" / "rmsnorm"
    files = [example / "kernels.toml", *example.glob("templates/*/*.*")]
    assert sum(len(it.read_text().splitlines()) for it in files) < 100
    shutil.copy(files[0], tmp_path)
    shutil.copytree(example / "templates", tmp_path / "templates")
    ops = built(tmp_path)

    x, residual = torch.randn(2, 2, 4096, device=DEVICE).bfloat16()
    assert ops.explain("rmsnorm", x, x[0], residual).specialized
    h = x.double() + residual.double()
    truth = torch.nn.functional.rms_norm(h, [4096], x[0].double(), 1e-6)
    torch.testing.assert_close(ops.rmsnorm(x, x[0], residual), truth.bfloat16())


def test_the_documented_family(tmp_path):
    blocks = examples("families.md")
    for name, text in blocks.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    own = Path("templates/swiglu/op.py")
    own.unlink()
    ops = built(tmp_path)
    x = torch.randn(2, 64, device=DEVICE)
    torch.testing.assert_close(ops.swiglu(x, x, activation="relu"), x.relu() * x)
    with pytest.raises(ValueError, match="activation is 'gelu'; expected 'silu' or"):
        ops.swiglu(x, x, activation="gelu")

    own.write_text(blocks[own.as_posix()])
    assert kernfit("gen", "--out", "own") == 0
    ops = load_package(tmp_path / "own").module("ops")
    gate = torch.randn(2, 3, 64, device=DEVICE, requires_grad=True)
    y, truth = ops.swiglu(gate, gate), torch.nn.functional.silu(gate) * gate
    torch.testing.assert_close(y, truth)
    gradients = [torch.autograd.grad(it.sum(), gate) for it in (y, truth)]
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
def test_a_new_family_is_tuned_within_a_budget(tmp_path):
    new_family("affine")
    # Few workers, as each loads torch.
    command = (
        "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-3:]);"
        "from kernfit.cli import main; main()"
    )
    python("-c", command, "tune", "--budget", 120, cwd=tmp_path)
    (path,) = tmp_path.glob("tuning/*/affine.json")
    document = json.loads(path.read_text())
    record = document["variants"]["fp32_cols256"]
    assert document["format"] == records.FORMAT
    assert record["card"] == torch.cuda.get_device_name(0)
    assert record["microseconds"] > 0 and record["error"] <= 1e-5
    assert kernfit("gen") == 0
    assert bool(list(tmp_path.glob("generated/affine/*__sm_*.py"))) == bool(
        record["knobs"]
    )
