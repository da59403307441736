"""CUDA graphs, full and piecewise, and vLLM's compiled path."""

import pytest
import torch
from cpu_engine import layers_of, started
from cpu_graphs import Graph
from unserved_calls import entries_for, noting_calls, unserved
from vllm_models import saved
from vllm_runs import assert_as_exact_as_transformers, short_run

COMPILED = dict(mode=3, backend="eager")  # Dynamo, and vLLM's cuts around the layers


@pytest.mark.parametrize(
    "name, compilation",
    [
        ("qwen3_5", {}),
        ("kimi_linear", {}),
        ("qwen3_next", COMPILED),
        ("nemotron_h", COMPILED),
    ],
)
def test_every_step_is_a_replay_with_padding(name, compilation, tmp_path):
    model = saved(tmp_path, name)
    compilation = compilation | dict(cudagraph_mode="FULL_AND_PIECEWISE")
    with started(tmp_path, graphs=[4, 48], compilation=compilation) as engine:
        replays = Graph.replays
        run = short_run(engine, 50)
        # So that a graph of the stock layers is not taken from vLLM's cache of compiled ones.
        assert "kernfit" in engine.vllm_config.compile_factors()["additional"]
    assert Graph.replays >= replays + 8
    assert_as_exact_as_transformers(model, run)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_capture_on_the_padding_page_alone(dtype, tmp_path):
    """vLLM first measures its graphs on as few pages as it has sequences, which may be one."""
    saved(tmp_path, "nemotron_h")
    calls = []
    with started(tmp_path, mamba_ssm_cache_dtype=dtype) as engine, noting_calls(calls):
        (layer,) = layers_of(engine)
        size = layer.get_kv_cache_spec(engine.vllm_config).page_size_bytes
        page = torch.zeros(1, 1, 1, size, dtype=torch.int8)
        layer.bind_kv_cache(page)
        engine.collective_rpc("execute_dummy_batch")
    assert not page.any() and unserved(calls, entries_for(tmp_path)) == []
