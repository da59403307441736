"""What a deployment puts around the layers: adapters, quantized projections, a connector, batch invariance."""

import functools
from unittest import mock

import null_connector
import peft
import pytest
import torch
from cpu_engine import idle, layers_of, started
from tiny_models import assert_near
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm_models import rewrite, saved
from vllm_runs import (
    Run,
    assert_as_exact_as_transformers,
    errors,
    serve,
    short_run,
    words,
)

from benchmarks.vllm_engine import pages_of
from kernfit.templates._engines.vllm import refusals
from kernfit.templates._engines.vllm.batches import BatchBuilder


def test_lora(tmp_path):
    model = saved(tmp_path, "qwen3_5")
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=targets, init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    adapted.save_pretrained(tmp_path / "adapter")
    with started(tmp_path, enable_lora=True, max_lora_rank=8) as engine:
        request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        engine.add_request = functools.partial(engine.add_request, lora_request=request)
        assert pages_of(engine) == {"CachePages"}
        run = short_run(engine, 50)
    assert_as_exact_as_transformers(adapted, run)
    ours, theirs = errors(adapted.unload(), run)
    assert ours > 4 * theirs, "the adapter does not matter"


def in_parts(values, weights):
    (key,) = (it for it in weights if "in_proj" in it)
    parts = zip(
        "z x B C dt".split(), weights.pop(key).split([32, 32, 32, 32, 2]), strict=True
    )
    return values, weights | {
        key.replace("in_proj", f"{name}_proj"): it.clone() for name, it in parts
    }


def test_a_projection_in_parts_of_different_formats(tmp_path, monkeypatch):
    """vLLM's quantized kernels are CUDA, so here the parts are all bf16."""
    groups = [("z",), ("x", "B", "C"), ("dt",)]
    monkeypatch.setattr(mamba_mixer2, "_in_proj_groups", lambda *_: groups)
    model = saved(tmp_path, "nemotron_h")
    rewrite(tmp_path, in_parts)
    with started(tmp_path) as engine:
        assert pages_of(engine) == {"CachePages"}
        assert_as_exact_as_transformers(model, short_run(engine, 50))


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_connector_finds_the_stock_pages(name, tmp_path):
    def layout(engine):
        config, (layer,) = engine.vllm_config, layers_of(engine)
        tensors = [(it.shape, it.stride(), it.dtype) for it in layer.kv_cache]
        return config.cache_config.block_size, layer.get_kv_cache_spec(config), tensors

    model, prompt = saved(tmp_path, name), words(50, 20)
    connector = dict(kv_transfer_config=KVTransferConfig(**null_connector.CONFIG))
    with mock.patch.object(refusals, "of_modes", lambda *_: ["a test"]):
        with idle(tmp_path, **connector) as engine:
            assert not pages_of(engine)
            stock = layout(engine)
    with started(tmp_path, **connector) as engine:
        assert pages_of(engine) == {"PoolPages"} and layout(engine) == stock
        with mock.patch.object(
            BatchBuilder, "build", autospec=True, side_effect=BatchBuilder.build
        ) as build:
            serve(engine, Run(), [(prompt, 1)])
        page = build.call_args.args[0].slots[0] + 1
        windows, states = layers_of(engine)[0].kv_cache
        window, state = windows[page].mT.double(), states[page].double()
    with torch.no_grad():
        truth = model.double()(
            torch.tensor([prompt]), use_cache=True
        ).past_key_values.layers[0]
    # transformers has the delta rule's state K first, and a window one longer.
    state = state.mT if name == "qwen3_5" else state
    assert_near(state, truth.recurrent_states[0][0].double(), 2e-2)
    assert_near(window, truth.conv_states[0][0, :, 1:], 2e-2)


def test_batch_invariance(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # It would replace PyTorch's own operations for good. vLLM's layers choose theirs anyway.
    monkeypatch.setattr(batch_invariant, "init_batch_invariance", lambda: None)
    model = saved(tmp_path, "qwen3_5")
    whole = dict(enable_chunked_prefill=False, enable_prefix_caching=False)
    with started(tmp_path, max_num_batched_tokens=128, **whole) as engine:
        assert pages_of(engine) == {"CachePages"}
        requests = [(words(50, it), 4) for it in (70, 9, 1)]
        together = serve(engine, Run(), requests)
        alone = [serve(engine, Run(), [it]).answers[0] for it in requests]
    assert together.answers == alone
    assert_as_exact_as_transformers(model, together)
