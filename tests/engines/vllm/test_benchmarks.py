"""What the benchmark and the test for a GPU do to an engine, on a CPU."""

import pytest
from cpu_engine import started
from typer.testing import CliRunner
from vllm_models import saved
from vllm_runs import (
    assert_as_exact_as_transformers,
    drafting,
    errors,
    logprobs_in,
    logprobs_in_prefill,
    mixed_run,
    worst,
)

from benchmarks import vllm_whole


def test_preemption_on_demand_and_the_same_tokens_as_prompts(tmp_path):
    model = saved(tmp_path, "nemotron_h")
    with started(tmp_path, speculative_config=drafting("ngram")) as engine:
        run = mixed_run(engine, 50, preempt_at=5)
        again = logprobs_in_prefill(engine, run)
    assert run.preemptions and any(it.cached for it in run.answers)
    assert_as_exact_as_transformers(model, run)
    assert worst(logprobs_in(run), again) <= 2 * errors(model, run)[1]


def test_the_timings(tmp_path, monkeypatch):
    for name, it in dict(CONTEXT=9, LONGEST=64, SETTLING=3, TIMED=2, ROUNDS=1).items():
        monkeypatch.setattr(vllm_whole, name, it)
    saved(tmp_path, "nemotron_h")
    with started(tmp_path) as engine:
        steps = vllm_whole.time_steps(engine, [1, 2])
        serving = vllm_whole.time_serving(engine, 2, 20, 3)
    assert list(steps) == ["ms a step of 1", "ms a step of 2"]
    assert (
        serving["tokens in a block"] == 16
        and min(*steps.values(), *serving.values()) > 0
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--side", "sglang"], "--side is sglang; expected"),
        (["--options", "{a"], "no JSON object"),
    ],
)
def test_a_wrong_option(arguments, message):
    outcome = CliRunner().invoke(vllm_whole.app, ["steps", *arguments])
    assert outcome.exit_code == 2 and message in outcome.output
