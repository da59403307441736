"""Two worker processes, which talk through gloo."""

import pytest
from cpu_engine import started
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm_models import FULL, LINEAR, saved
from vllm_runs import assert_as_exact_as_transformers, drafting, mixed_run, short_run

from benchmarks.vllm_engine import pages_of

TWO_HEADS = dict(num_attention_heads=2, num_key_value_heads=2)
QWEN = TWO_HEADS | dict(linear_num_key_heads=2, linear_num_value_heads=4)
SHARDED = dict(tensor_parallel_size=2, distributed_executor_backend="mp")


@pytest.mark.parametrize(
    "name, changes",
    [("qwen3_next", QWEN), ("kimi_linear", {}), ("nemotron_h", TWO_HEADS)],
)
def test_tensor_parallel(name, changes, tmp_path):
    model = saved(tmp_path, name, **changes)
    with started(tmp_path, mamba_ssm_cache_dtype="float32", **SHARDED) as engine:
        assert pages_of(engine) == {"CachePages"}
        assert_as_exact_as_transformers(model, short_run(engine, 50))


def test_a_projection_that_every_rank_has_whole(tmp_path, monkeypatch):
    """As AWQ and GPTQ have that of b and a."""
    layer = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention
    monkeypatch.setattr(layer, "maybe_disable_tp", lambda *_: True)
    model = saved(tmp_path, "qwen3_5", **QWEN)
    with started(tmp_path, **SHARDED) as engine:
        assert pages_of(engine) == {"CachePages"}
        assert_as_exact_as_transformers(model, short_run(engine, 50))


def test_a_pipeline_with_drafts(tmp_path):
    model = saved(
        tmp_path,
        "nemotron_h",
        layers_block_type=[LINEAR, FULL] * 2,
        num_hidden_layers=4,
    )
    options = dict(pipeline_parallel_size=2, distributed_executor_backend="mp")
    with started(tmp_path, speculative_config=drafting("ngram"), **options) as engine:
        assert pages_of(engine) == {"CachePages"}
        run = mixed_run(engine, 50)
    assert any(it.cached for it in run.answers) and len(run.accepted) > 2
    assert_as_exact_as_transformers(model, run)
