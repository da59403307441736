"""Which kernels a deployment runs: the built-in variants, or a package from `kernfit init --engine vllm`."""

import pytest
from conftest import ROOT
from cpu_engine import started
from generating import kernfit
from unserved_calls import entries_for, noting_calls, unserved
from vllm_models import saved
from vllm_runs import assert_as_exact_as_transformers, drafting, short_run

from benchmarks.vllm_engine import pages_of

QWEN = dict(
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
NEMOTRON = dict(mamba_num_heads=16, mamba_head_dim=64, ssm_state_size=128)
BF16 = dict(mamba_ssm_cache_dtype="bfloat16")
PUBLISHED = {
    "qwen3_5": ("qwen3_5", QWEN, {}),
    "qwen3_5 with drafts": (
        "qwen3_5",
        QWEN,
        dict(speculative_config=drafting("ngram")),
    ),
    "qwen3_next": ("qwen3_next", QWEN, {}),
    "kimi_linear": ("kimi_linear", dict(linear_head_dim=128, linear_num_heads=8), {}),
    "nemotron_h": ("nemotron_h", NEMOTRON, {}),
    "nemotron_h in bf16": ("nemotron_h", NEMOTRON, BF16),
}


@pytest.mark.parametrize("name, changes, options", PUBLISHED.values(), ids=PUBLISHED)
def test_the_built_in_variants_take_published_heads(name, changes, options, tmp_path):
    saved(tmp_path, name, **changes)
    calls = []
    with (
        noting_calls(calls, run=False),
        started(tmp_path, kv_cache_memory_bytes=2**25, **options) as engine,
    ):
        short_run(engine, 50)
    assert unserved(calls, ROOT / "kernels.toml") == []


def test_a_generated_package_runs_two_ranks_strictly(
    tmp_path, monkeypatch, copied_generics
):
    heads = dict(num_attention_heads=2, num_key_value_heads=2)
    model = saved(
        tmp_path, "qwen3_5", linear_num_key_heads=2, linear_num_value_heads=4, **heads
    )
    config = entries_for(tmp_path, "--tensor-parallel", 2)
    assert (
        kernfit("gen", "--config", config, "--out", tmp_path / "own_kernels").status
        == 0
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KERNFIT_KERNELS", "own_kernels")
    monkeypatch.setenv("KERNFIT_STRICT", "1")
    options = dict(tensor_parallel_size=2, distributed_executor_backend="mp")
    with started(tmp_path, speculative_config=drafting("ngram"), **options) as engine:
        assert pages_of(engine) == {"CachePages"}
        assert_as_exact_as_transformers(model, short_run(engine, 50))
