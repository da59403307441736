"""`kernfit bench`, and the report of the project's own comparison."""

import json
import sys

import pytest
from conftest import GPU, ROOT
from fitting import kernfit

sys.path.insert(0, str(ROOT))
from benchmarks.report import best_rival, markdown  # noqa: E402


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
