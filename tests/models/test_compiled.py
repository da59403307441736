"""Accelerated layers and models under `torch.compile` and `torch.export`."""

import pytest
import torch
import transformers
from conftest import DEVICE, GPU
from tiny_models import (
    alone,
    assert_near,
    cached,
    gradients,
    pair,
    positions_of,
    recurrent_layer,
    tensor,
    tokens,
)
from torch._dynamo.testing import CompileCounterWithBackend

IDS = tokens(1, 6)


@pytest.fixture(autouse=True)
def uncompiled():
    """All architectures share one `forward`, and so one limit on recompiling."""
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["kimi_linear", "falcon_h1", "lfm2"])
def test_a_layer_compiles_whole(name):
    slow, fast = pair(name)
    x, layer = torch.randn(1, 5, 32, device=DEVICE), recurrent_layer(fast)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    offsets = torch.tensor([0, 2, 5], device=DEVICE)
    wanted, got = (it(x, cu_seq_lens_q=offsets).sin().sum() for it in (layer, compiled))
    assert_near(gradients(layer, got), gradients(layer, wanted))

    found = []
    with torch.no_grad():
        for run in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
            cache = transformers.DynamicCache(config=fast.config)
            found.append(torch.cat([run(it, cache) for it in x.split([4, 1], 1)], 1))
    assert_near(found[1], found[0])


@torch.no_grad()
def test_a_model_decodes_compiled_whole():
    slow, fast = pair("mamba2")
    wanted = slow(IDS[:, :1], use_cache=True, **cached(slow(IDS, use_cache=True)))
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    got = compiled(IDS[:, :1], use_cache=True, **cached(fast(IDS, use_cache=True)))
    assert_near(got.logits, wanted.logits)


@pytest.mark.parametrize("name", ["qwen3_next", "kimi_linear", "falcon_h1", "lfm2"])
@torch.no_grad()
def test_a_layer_exports_for_any_batch_and_length(name):
    layer = recurrent_layer(pair(name)[1])
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    example, x = torch.randn(2, 7, 32, device=DEVICE), torch.randn(
        1, 3, 32, device=DEVICE
    )
    program = torch.export.export(layer, (example,), dynamic_shapes=({**dims},))
    assert torch.equal(program.module()(x), layer(x))


@pytest.mark.parametrize("name, fullgraph", [("qwen3_5", False), ("falcon_h1", True)])
def test_one_graph_trains_on_any_count_of_sequences(name, fullgraph):
    slow, fast = pair(name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fast.train(), fullgraph=fullgraph, backend=counter)
    for lengths in ([4, 2], [6], [1, 2, 3]):
        got = compiled(IDS, position_ids=positions_of(lengths), use_cache=True).logits
        wanted = alone(slow, IDS, lengths)
        assert_near(got, wanted)
    assert counter.frame_count == 1
    wanted = gradients(slow, wanted.sin().sum())
    assert_near(gradients(fast, got.sin().sum()), wanted, 2e-4)


@torch.no_grad()
def test_a_compiled_prefill_leaves_a_cache_unless_it_was_packed():
    (slow, fast), mask = pair("mamba2"), tensor([[1, 1, 0, 1, 0]])
    compiled = torch.compile(fast, fullgraph=True, backend="eager")

    def step_after(positions):
        given = dict(attention_mask=mask, position_ids=tensor([positions]))
        cache = cached(compiled(IDS[:, :5], use_cache=True, **given))
        return fast(IDS[:, 5:], use_cache=True, **cache).logits

    assert_near(step_after([0, 1, 1, 2, 1]), slow(IDS[:, [0, 1, 3, 5]]).logits[:, 3:])
    with pytest.raises(ValueError, match="comes from a packed batch"):
        step_after([0, 1, 1, 0, 1])


@pytest.mark.skipif(GPU, reason="a failed assertion leaves a GPU unusable")
@torch.no_grad()
def test_a_compiled_call_that_continues_a_cache_asserts_that_it_is_not_packed():
    fast = pair("lfm2")[1]
    layer, x = recurrent_layer(fast), torch.randn(1, 2, 32)
    cache = transformers.DynamicCache(config=fast.config)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    layer(x, cache)
    compiled(x, cache, position_ids=tensor([[2, 3]]))
    with pytest.raises(RuntimeError, match="holds earlier tokens"):
        compiled(x, cache, position_ids=tensor([[4, 0]]))


@torch.no_grad()
def test_a_mask_of_a_fixed_shape_suits_an_input_of_an_open_one():
    layer, x = recurrent_layer(pair("lfm2")[1]), torch.randn(2, 3, 32, device=DEVICE)
    mask = tensor([[1, 0, 1], [1, 1, 1]])
    torch._dynamo.maybe_mark_dynamic(x, 0)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_near(compiled(x, None, mask), layer(x, None, mask))
