"""Each model that the plug-in serves, in the whole engine, against transformers in float64."""

import pytest
from cpu_engine import started
from unserved_calls import entries_for, noting_calls, unserved
from vllm_models import saved, with_vision
from vllm_runs import assert_as_exact_as_transformers, drafting, short_run

from benchmarks.vllm_engine import pages_of

FP32 = dict(mamba_ssm_cache_dtype="float32")
NGRAM = dict(speculative_config=drafting("ngram"))
ODD = dict(linear_key_head_dim=18, linear_value_head_dim=6, linear_conv_kernel_dim=3)
CASES = {
    "qwen3_5": ("qwen3_5", {}, {}, "CachePages"),
    "qwen3_5 in bf16": (
        "qwen3_5",
        ODD,
        dict(mamba_ssm_cache_dtype="bfloat16"),
        "PoolPages",
    ),
    "qwen3_5_moe": ("qwen3_5_moe", {}, FP32, "CachePages"),
    "qwen3_next": ("qwen3_next", dict(linear_num_value_heads=4), {}, "PoolPages"),
    "olmo_hybrid": ("olmo_hybrid", {}, FP32, "PoolPages"),
    "olmo_hybrid with drafts": ("olmo_hybrid", {}, NGRAM, "CachePages"),
    "kimi_linear": ("kimi_linear", {}, {}, "CachePages"),
    "mamba2": ("mamba2", {}, {}, "PoolPages"),
    "nemotron_h": ("nemotron_h", {}, {}, "CachePages"),
    "granitemoehybrid": ("granitemoehybrid", {}, FP32, "CachePages"),
    "falcon_h1": ("falcon_h1", {}, FP32, "CachePages"),
}


@pytest.mark.parametrize("name, changes, options, pages", CASES.values(), ids=CASES)
def test_prefills_and_steps(name, changes, options, pages, tmp_path):
    """The entries of `kernfit init --engine vllm` take all their calls."""
    model, calls = saved(tmp_path, name, **changes), []
    with noting_calls(calls), started(tmp_path, **options) as engine:
        assert pages_of(engine) == {pages}
        assert_as_exact_as_transformers(model, short_run(engine, 50))
    assert unserved(calls, entries_for(tmp_path)) == []


def test_the_class_of_the_published_qwen3_5(tmp_path):
    model = saved(tmp_path, "qwen3_5")
    with_vision(tmp_path)
    with started(tmp_path, language_model_only=True) as engine:
        assert pages_of(engine) == {"CachePages"}
        assert_as_exact_as_transformers(model, short_run(engine, 50))
