"""`kernfit bench`, and the report of the project's own comparison."""

import json
import sys

import pytest
import torch
from conftest import GPU, ROOT
from fitting import kernfit

from kernfit import ops

sys.path.insert(0, str(ROOT))
from benchmarks import chart, lengths, published, sweep  # noqa: E402
from benchmarks.report import best_rival, markdown, speedups, summary  # noqa: E402


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert kernfit("new", "scaled") == 0
    config = tmp_path / "kernels.toml"
    config.write_text('families = ["scaled"]\n[[scaled]]\ndtype = "bf16"\n')
    assert kernfit("gen") == 0


@pytest.mark.skipif(GPU, reason="is about having no GPU")
def test_bench_says_that_it_needs_a_gpu(project, capsys):
    assert kernfit("bench") == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_reports_each_variant(project, capsys):
    capsys.readouterr()
    assert kernfit("bench", "--json") == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["variant"] == "scaled/bf16" and row["within_tolerance"]
    for figure in ("microseconds", "generic_microseconds", "pytorch_microseconds"):
        assert row[figure] > 0


@pytest.mark.host
def test_an_inaccurate_rival_is_not_the_best_and_a_loss_is_shown():
    runs = {
        "kernfit": {"gpu": 10.0, "error": 1e-6},
        "rough": {"gpu": 1.0, "error": 1e-3},
        "exact": {"gpu": 8.0, "error": 1e-7},
        "slow": {"gpu": 80.0, "error": 1e-7},
    }
    row = {"inputs": "[4]", "floor": 5, "tolerance": 1e-5, "runs": runs}
    assert best_rival(row) == "exact"
    last = markdown({"workloads": {"a/b": row}}).splitlines()[-1]
    assert last == "| a: b | `[4]` | 5 | 10.0 | 1e-06 | exact | 8.0 | 1e-07 | 0.80 |"


@pytest.mark.host
def test_a_sweep_is_summed_up_by_its_median_and_its_worst():
    def row(**rivals):
        runs = {name: {"gpu": it, "error": 0} for name, it in rivals.items()}
        return {"tolerance": 1e-5, "runs": runs | {"kernfit": {"gpu": 10.0}}}

    rows = {f"a/forward: {n} 8": row(FLA=n) for n in (30, 9, 12)}
    rows |= {"a/forward: alone": row(), "a/training: 1 8": row(FLA=20, other=50)}
    assert summary(speedups({"workloads": rows})).splitlines()[2:] == [
        "| a: forward | 3 | 3.00 | 1.20 | 0.90 | 9 8 |",
        "| a: training | 1 | 2.00 | 2.00 | 2.00 | 1 8 |",
    ]


@pytest.mark.host
def test_the_chart_has_the_manuals_rows_and_marks_other_runs():
    found = chart.published_speedups((ROOT / "docs/performance.md").read_text("utf-8"))
    assert found["KDA: training"][1] == "cuDNN*"
    assert found["Delta rule: batch"][1] == "FlashInfer*"
    assert found["sketched_linear: fp32"] == (3.0, "cuBLAS")


class WithoutMemory(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        moved = {"device": "meta"} if "device" in (kwargs or {}) else {}
        return function(*args, **(kwargs or {}) | moved)


def is_specialized(operation, build, *sizes):
    with WithoutMemory():
        it = build(*sizes)
    return ops.explain(operation, *it.inputs, **it.options).specialized


@pytest.mark.host
def test_published_heads_and_their_shards_have_specialized_variants():
    shapes = {k: it for k, it in published.published().items() if "d: 4 4096" in k}
    assert len(shapes) > 20
    for name, build in shapes.items():
        assert is_specialized(name.partition("/")[0], build), name


@pytest.mark.host
def test_the_sweep_meets_no_specialized_variant_and_the_lengths_no_other():
    shapes = sweep.sweep()
    assert len(shapes) == sweep.SHAPES * (2 * len(sweep.KINDS) - 1)
    for name, build in shapes.items():
        if "forward" in name:
            assert not is_specialized(name.partition("/")[0], build), name
    assert {it.partition("/")[0] for it in shapes} == set(lengths.CALLS)
    for name, build in lengths.CALLS.items():
        for length in lengths.lengths()[:3]:
            assert is_specialized(name, build, length), (name, length)
