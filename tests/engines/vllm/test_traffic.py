"""Long mixed runs: prefix hits, preemption, recycled pages and drafts, against float64."""

import pytest
import torch
import transformers
from cpu_engine import layers_of, started
from cpu_graphs import Graph
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm_models import FULL, LINEAR, saved
from vllm_runs import (
    Run,
    assert_as_exact_as_transformers,
    drafting,
    errors,
    mixed_run,
    serve,
    words,
)

from benchmarks.vllm_engine import pages_of
from kernfit.templates._engines.vllm import batches

NGRAM = drafting("ngram")
TWO_GROUPS = dict(num_hidden_layers=3, layers_block_type=[LINEAR, LINEAR, FULL])


def poison(engine):
    """As if other requests had left NaN in all pages but the padding's."""
    for layer in layers_of(engine):
        for it in layer.kv_cache:
            it[1:].view(torch.uint8).fill_(255)


def has_hits(run):
    return any(it.cached for it in run.answers)


@pytest.mark.parametrize(
    "dtype, pages", [("float32", "CachePages"), ("float16", "PoolPages")]
)
def test_a_crowded_engine(dtype, pages, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFIT_CHECK", "1")
    model = saved(tmp_path, "nemotron_h")
    with started(
        tmp_path, mamba_ssm_cache_dtype=dtype, num_gpu_blocks_override=14
    ) as engine:
        assert pages_of(engine) == {pages}
        poison(engine)
        run = mixed_run(engine, 50, length=24)
    assert run.preemptions and has_hits(run)
    assert_as_exact_as_transformers(model, run)


def test_a_crowded_engine_with_drafts_in_full_graphs(tmp_path):
    model, replays = saved(tmp_path, "qwen3_5"), Graph.replays
    options = dict(speculative_config=drafting("mtp"), num_gpu_blocks_override=20)
    with started(tmp_path, graphs=[4, 16], **options) as engine:
        poison(engine)
        run = mixed_run(engine, 50, length=24)
    assert run.preemptions and has_hits(run) and run.accepted == {0, 1, 2, 3}
    assert Graph.replays > replays + 20
    assert_as_exact_as_transformers(model, run)


def eagle(folder, method):
    name = {"eagle": "LlamaForCausalLM", "eagle3": "Eagle3LlamaForCausalLM"}[method]
    sizes = dict(
        vocab_size=50, draft_vocab_size=50, hidden_size=32, intermediate_size=32
    )
    sizes |= dict(num_hidden_layers=1, num_attention_heads=1, head_dim=256)
    config = transformers.LlamaConfig(
        architectures=[name], eagle_aux_hidden_state_layer_ids=[0, 1, 2], **sizes
    )
    config.save_pretrained(folder)
    return drafting(
        method, model=str(folder), draft_load_config={"load_format": "dummy"}
    )


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_a_drafter_of_its_own(method, tmp_path):
    model = saved(tmp_path, "qwen3_5")
    with started(
        tmp_path, speculative_config=eagle(tmp_path / "drafter", method)
    ) as engine:
        assert pages_of(engine) == {"CachePages"}
        run = mixed_run(engine, 50)
    assert has_hits(run) and run.accepted == {0, 1, 2, 3}
    assert_as_exact_as_transformers(model, run)


@pytest.mark.parametrize(
    "name, changes, options",
    [
        ("kimi_linear", {}, dict(mamba_block_size=16)),
        ("nemotron_h", TWO_GROUPS, dict(graphs=[4, 16])),
        ("nemotron_h", {}, dict(block_size=32, prefix_match_unit=8, max_model_len=256)),
        ("nemotron_h", {}, dict(async_scheduling=False)),
    ],
    ids=["kda", "two groups of pages", "hits inside blocks", "synchronous"],
)
def test_prefix_hits_after_drafts(name, changes, options, tmp_path):
    model = saved(tmp_path, name, **changes)
    with started(tmp_path, speculative_config=NGRAM, **options) as engine:
        poison(engine)
        run = mixed_run(engine, 50)
    assert has_hits(run) and len(run.accepted) > 2
    assert_as_exact_as_transformers(model, run)


def test_drafts_with_windows_that_have_their_channels_first(tmp_path, channels_first):
    model = saved(tmp_path, "nemotron_h")
    with started(tmp_path, speculative_config=NGRAM) as engine:
        assert layers_of(engine)[0].kernfit_pages.channels_first
        run = mixed_run(engine, 50)
    assert has_hits(run) and run.accepted == {0, 1, 2, 3}
    assert_as_exact_as_transformers(model, run)


@pytest.fixture
def channels_first(monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    get_conv_state_layout.cache_clear()
    yield
    get_conv_state_layout.cache_clear()


def test_drafts_without_prefix_caching(tmp_path):
    model = saved(tmp_path, "mamba2")
    with started(
        tmp_path, speculative_config=NGRAM, enable_prefix_caching=False
    ) as engine:
        poison(engine)
        run = serve(engine, Run(), [(words(50, it), 24) for it in (70, 1, 30)])
    assert run.accepted == {0, 1, 2, 3}
    assert_as_exact_as_transformers(model, run)


def test_these_runs_show_a_copy_that_forgets_its_accepted_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(
        batches.BatchBuilder, "_accepted", lambda self, pages, standing: standing
    )
    model = saved(tmp_path, "nemotron_h")
    with started(tmp_path, speculative_config=NGRAM) as engine:
        poison(engine)
        ours, theirs = errors(model, mixed_run(engine, 50))
    assert ours > 4 * theirs
