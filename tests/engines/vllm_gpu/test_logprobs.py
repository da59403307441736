"""The whole of vLLM on a GPU, with and without the plug-in, through a long mixed run."""

import pytest
from vllm_models import FULL, LINEAR, saved
from vllm_runs import (
    drafting,
    errors,
    logprobs_in,
    logprobs_in_prefill,
    mixed_run,
    worst,
)

from benchmarks.vllm_engine import in_own_process, pages_of, start

pytestmark = pytest.mark.gpu

LAYERS = [LINEAR, LINEAR, LINEAR, FULL]
SIZES = dict(
    hidden_size=64, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=4
)
QWEN = dict(linear_num_key_heads=16, linear_num_value_heads=32, layer_types=LAYERS)
QWEN |= dict(linear_key_head_dim=128, linear_value_head_dim=128)
NEMOTRON = dict(mamba_num_heads=16, mamba_head_dim=64, ssm_state_size=128, n_groups=2)
NEMOTRON |= dict(chunk_size=128, num_key_value_heads=1, layers_block_type=LAYERS)
MODELS = {"qwen3_5": (QWEN, "mtp"), "nemotron_h": (NEMOTRON, "ngram")}

OPTIONS = dict(
    dtype="bfloat16", attention_backend="FLASH_ATTN", gpu_memory_utilization=0.05
)
OPTIONS |= dict(kv_cache_memory_bytes=2 << 30)  # so that others may share the GPU
OPTIONS |= dict(
    max_model_len=4096, max_num_seqs=16, max_num_batched_tokens=1024, max_logprobs=-1
)
GRAPHS = dict(cudagraph_mode="FULL_AND_PIECEWISE", cudagraph_capture_sizes=[4, 16, 64])


def side(folder, options, other=None):
    """Its pages, its run, and what it gives for the tokens of the `other` side's run."""
    engine = start(str(folder), **options)
    run = mixed_run(engine, 50, length=96, repeats=3, preempt_at=20)
    return pages_of(engine), run, other and logprobs_in_prefill(engine, other)


@pytest.mark.parametrize("mode", ["steps", "drafts", "compiled"])
@pytest.mark.parametrize("name", MODELS)
def test_the_plug_in_is_as_exact_as_the_stock_engine(name, mode, tmp_path, monkeypatch):
    drafts, level = mode == "drafts", 3 if mode == "compiled" else 0
    if level:  # or else Qwen3.5 is cut into graphs without the compiler
        monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")
    changes, method = MODELS[name]
    model = saved(tmp_path, name, **SIZES | changes)
    options = OPTIONS | dict(speculative_config=drafting(method) if drafts else None)
    options |= dict(compilation_config=GRAPHS | dict(mode=level))
    pages, ours, _ = in_own_process("kernfit", side, tmp_path, options)
    no_pages, stock, stock_on_ours = in_own_process("", side, tmp_path, options, ours)

    assert (pages, no_pages) == ({"CachePages"}, set())
    assert ours.preemptions and any(it.cached for it in ours.answers)
    assert ours.accepted == ({0, 1, 2, 3} if drafts else {0})
    (error, transformers), (stock_error, _) = errors(model, ours), errors(model, stock)
    apart = worst(logprobs_in(ours), stock_on_ours)
    print(
        f"Against float64: kernfit {error:.4f}, vLLM {stock_error:.4f}, transformers {transformers:.4f}"
    )
    print(f"kernfit against vLLM: {apart:.4f}, in {len(stock_on_ours)} steps")
    assert error <= 2 * transformers and apart <= 3 * transformers
