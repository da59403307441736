"""The tuner's decisions, on made-up times, and the pool that runs its candidates."""

import itertools
import math
import time
from pathlib import Path

import pytest
from conftest import ROOT
from fitting import kernfit

from kernfit.config.reader import load_config, parse_config
from kernfit.harness.workers import Crash, Pool
from kernfit.tune.candidates import Measurement
from kernfit.tune.search import Search, is_better

pytestmark = pytest.mark.host

ENTRY = "[[mul_sum]]\ndtype = 'bf16'\nterms = 2\nrows = 1\ncols = 4096\n"
WRONG = Measurement(problem="y has error 1e0")


def search(more="", start=None):
    config = parse_config(ENTRY + more, Path("absent/kernels.toml"))
    return Search(config.select(["mul_sum"])[0], start or {}, 132)


def test_a_search_can_start_on_every_built_in_variant():
    """Some heuristics read a stride."""
    variants = [
        it for it in load_config(ROOT / "kernels.toml").select([]) if not it.generic
    ]
    searches = [Search(it, {}, 132) for it in variants]
    assert all(any(itertools.islice(it.proposals(), 3)) for it in searches)
    assert {it.effective(()).get("x_stride_D") for it in searches} == {None, 1}


def test_tune_without_a_gpu_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "kernels.toml").write_text(ENTRY)
    assert kernfit("tune", "--config", tmp_path / "kernels.toml") == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert not (tmp_path / "tuning").exists()


@pytest.mark.parametrize(
    "new, old, expected",
    [
        (Measurement((90,)), Measurement((100,)), True),
        (Measurement((99.5,)), Measurement((100,)), False),
        (Measurement((90,), noise=0.06), Measurement((100,), noise=0.06), False),
        (Measurement((50, 120)), Measurement((100, 100)), False),
        (WRONG, Measurement((100,)), False),
        (Measurement((900,)), WRONG, True),
        (WRONG, WRONG, False),
    ],
)
def test_a_gain_must_exceed_the_noise_and_cost_no_sample(new, old, expected):
    assert is_better(new, old) == expected


def test_the_heuristics_and_the_last_record_are_tried_first():
    first = itertools.islice(search(start={"WARPS": 8}).proposals(), 2)
    assert list(first) == [(), (("WARPS", 8),)]


def test_knobs_that_the_config_sets_are_left_alone():
    proposals = search("knobs.WARPS = 2").proposals()
    assert {name for it in proposals for name, _ in it} == {"BLOCK", "REGISTERS"}


def test_knobs_that_launch_the_same_code_are_tried_once():
    it = search()
    assert it.is_new((), "same")
    assert not it.is_new((("WARPS", 8),), "same")
    assert it.idle == {"WARPS"} and (("WARPS", 8),) not in it.proposals()


def test_the_descent_ends_on_the_fastest_correct_knobs():
    def measure(values):
        if values["WARPS"] == 1:
            return WRONG
        return Measurement((10 * values["WARPS"] + math.log2(8192 / values["BLOCK"]),))

    it = search()
    while (knobs := next(it.proposals(), None)) is not None:
        assert it.is_new(knobs, repr(knobs))
        it.results[knobs] = measure(it.effective(knobs))
        it.best = it.challenger() or it.best
    assert dict(it.best) == {"BLOCK": 4096, "WARPS": 2}


def test_the_pool_outlives_a_crash_an_error_and_a_hang(tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()  # workers load it, and these jobs need none of it
    monkeypatch.syspath_prepend(tmp_path)
    crash, error, hang = "__import__('os')._exit(3)", "1 / 0", 3600
    with Pool(2, interpret=True) as pool:
        results = dict(pool.map(eval, [crash, error, "6 * 7"]))
        assert results == {
            crash: Crash("its process died with status 3"),
            error: Crash("ZeroDivisionError: division by zero"),
            "6 * 7": 42,
        }
        late = pool.map(time.sleep, [hang], timeout=1)
        assert list(late) == [(hang, Crash("no answer in 1 s"))]
        assert list(pool.map(time.sleep, [hang], end=time.monotonic() + 0.2)) == []
        assert list(pool.map(abs, [-5])) == [(-5, 5)]
