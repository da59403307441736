"""`kernfit tune` from end to end, with workers that make up their times."""

import json
from types import SimpleNamespace

import pytest
from fitting import kernfit

from kernfit.harness.gpus import describe_gpu
from kernfit.harness.workers import Crash
from kernfit.tune import candidates, command, tuner
from kernfit.tune.candidates import Measurement

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("copied_generics")]

ENTRY = """
families = ["mul_sum"]
[[mul_sum]]
dtype = "bf16"
terms = 2
rows = 1
cols = {}
"""
NAME = "bf16_terms2_rows1_cols4096"
WRONG = Measurement(problem="y has error 1e0")
GPU_INFO = dict(architecture="sm_90", processors=132, card="A GPU", triton="3.6.0")
GPU_INFO |= dict(cuda_capability=90)


class Workers:
    """Stands for both pools and for the clock. Timing a candidate takes 0.1 s."""

    size = 16

    def __init__(self, folder):
        self.folder, self.now, self.timed = folder, 0.0, []
        self.gpu, self.precompile = GPU_INFO, lambda knobs: ""
        self.measure = lambda knobs: Measurement((100,))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def warm(self):
        pass

    def map(self, function, jobs, timeout=None, end=float("inf")):
        for job in jobs:
            if self.now >= end:
                return
            if function is describe_gpu:
                yield job, self.gpu
            elif function is candidates.identify:
                yield job, repr(job.knobs)
            elif function is candidates.precompile:
                yield job, self.precompile(dict(job.knobs))
            else:
                self.now += 0.1
                self.timed.append(job)
                yield job, self.measure(dict(job.knobs))

    def request(self, cols):
        (self.folder / "kernels.toml").write_text(ENTRY.format(cols))

    def tune(self, *flags):
        self.timed.clear()
        return kernfit("tune", "--config", self.folder / "kernels.toml", *flags)

    @property
    def path(self):
        return self.folder / "tuning" / "sm_90" / "mul_sum.json"

    @property
    def records(self):
        return json.loads(self.path.read_text())["variants"]


@pytest.fixture
def workers(tmp_path, monkeypatch):
    made = Workers(tmp_path)
    made.request(4096)
    monkeypatch.setattr(command, "Pool", lambda size: made)
    monkeypatch.setattr(command, "require_gpu", lambda name: None)
    monkeypatch.setattr(command, "scratch_package", lambda config, folder: None)
    for module in (command, tuner):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: made.now))
    return made


def by_warps(times):
    """100 µs, but for the numbers of warps that are given."""

    def measure(knobs):
        found = times.get(knobs.get("WARPS"), 100)
        return Measurement((found,), error=2e-3) if isinstance(found, int) else found

    return measure


def test_the_winner_is_recorded_and_gen_bakes_it_in(workers, capsys):
    workers.measure = by_warps({2: 80})
    assert workers.tune() == 0
    record = workers.records[NAME]
    assert len(record.pop("kernels")) == 16 and record.pop("samples")
    assert record == {
        "card": "A GPU",
        "triton": "3.6.0",
        "knobs": {"WARPS": 2},
        "microseconds": 80,
        "untuned_microseconds": 100,
        "error": 2e-3,
        "finished": True,
    }
    assert kernfit("gen", "--config", workers.folder / "kernels.toml") == 0
    assert "stale" not in capsys.readouterr().err
    module = workers.folder / "generated" / "mul_sum" / f"{NAME}__sm_90.py"
    assert "num_warps=2" in module.read_text()


def test_wrong_crashing_and_oversized_candidates_are_discarded(workers):
    workers.measure = by_warps({1: WRONG, 2: Crash("it died"), 8: 10})
    workers.precompile = lambda knobs: "DoesNotFit" * (knobs.get("WARPS") == 8)
    assert workers.tune() == 0
    assert {dict(it.knobs).get("WARPS") for it in workers.timed} == {None, 1, 2}
    assert workers.records[NAME]["knobs"] == {}


def test_one_lucky_timing_changes_nothing(workers):
    luck = [Measurement((50,))]
    workers.measure = lambda knobs: (
        luck.pop() if luck and knobs == {"WARPS": 2} else Measurement((100,))
    )
    assert workers.tune() == 0
    assert not luck and workers.records[NAME]["knobs"] == {}


def test_a_recorded_choice_that_has_become_wrong_is_replaced(workers):
    workers.measure = by_warps({2: 80})
    workers.tune()
    workers.measure = by_warps({2: WRONG})
    assert workers.tune("--again") == 0
    assert workers.records[NAME]["knobs"] == {}


def test_with_no_correct_candidate_it_fails_and_records_nothing(workers, capsys):
    workers.measure = lambda knobs: WRONG
    assert workers.tune() == 1
    assert WRONG.problem in capsys.readouterr().err
    assert not workers.path.exists()


def test_a_budget_is_kept_and_the_next_run_starts_with_what_was_left(workers, capsys):
    workers.request([1000 * it for it in range(1, 9)])
    assert workers.tune("--budget", "1") == 0
    assert workers.now < 1.11
    assert "8 of 8 searches are unfinished" in capsys.readouterr().out
    done = set(workers.records)
    assert 0 < len(done) < 8
    assert workers.tune() == 0
    assert workers.timed[0].label.split("/")[1] not in done
    assert [it["finished"] for it in workers.records.values()] == [True] * 8


@pytest.mark.parametrize("budget", [8, 16])
def test_a_small_budget_is_shared_by_all_variants(workers, budget):
    workers.request([1000 * it for it in range(1, 31)])
    assert workers.tune("--budget", str(budget)) == 0
    assert len(workers.records) == 30
    assert 0.7 * budget < workers.now <= budget


def test_a_finished_search_is_repeated_only_if_asked_or_stale(workers):
    workers.tune()
    before = workers.path.read_text()
    assert workers.tune() == 0 and not workers.timed
    assert workers.tune("--again") == 0 and workers.timed
    workers.path.write_text(before.replace(workers.records[NAME]["kernels"], "old"))
    assert workers.tune() == 0 and workers.timed
    assert workers.path.read_text() == before


def test_a_record_that_names_no_kernels_is_resumed_and_renewed(workers):
    workers.measure = by_warps({2: 80})
    workers.tune()
    before = workers.path.read_text()
    workers.path.write_text(before.replace('"kernels"', '"template"'))
    assert workers.tune() == 0
    assert [it.knobs for it in workers.timed[:2]].count((("WARPS", 2),)) == 1
    assert workers.path.read_text() == before


def test_an_interruption_keeps_the_rounds_that_ended(workers):
    def measure(knobs):
        if workers.path.exists():
            raise KeyboardInterrupt
        return by_warps({2: 80})(knobs)

    workers.measure = measure
    assert workers.tune() == 130
    record = workers.records[NAME]
    assert record["knobs"] == {"WARPS": 2} and not record["finished"]


def test_a_gpu_that_cannot_be_used_is_named(workers, capsys):
    workers.gpu = Crash("out of memory")
    assert workers.tune() == 2
    assert "the GPU cannot be used: out of memory" in capsys.readouterr().err
