"""Each architecture, accelerated, against transformers' PyTorch path."""

import pytest
import torch
from conftest import DEVICE
from tiny_models import (
    ARCHITECTURES,
    KINDS,
    assert_near,
    cache_contents,
    cached,
    gradients,
    pair,
    tokens,
)

import kernfit

each = pytest.mark.parametrize("name", ARCHITECTURES)


def trained(model, ids, **keywords):
    output = model.train()(ids, labels=ids, **keywords)
    return {"logits": output.logits} | gradients(model, output.loss)


@each
def test_logits_and_gradients(name):
    stock, fast = pair(name)
    wanted = trained(stock, tokens(1, 19), use_cache=False)
    assert_near(trained(fast, tokens(1, 19), use_cache=False), wanted, 2e-4)


@each
@torch.no_grad()
def test_prefill_decoding_and_a_cache_continued_by_several_tokens(name):
    models, caches = pair(name), [{}, {}]
    for ids in tokens(1, 12).split([2, 1, 8, 1], 1):
        wanted, got = (
            it(ids, use_cache=True, **cache)
            for it, cache in zip(models, caches, strict=True)
        )
        assert_near(got.logits, wanted.logits)
        assert_near(cache_contents(got), cache_contents(wanted))
        caches = [cached(wanted), cached(got)]


@pytest.mark.parametrize("name", [*KINDS, "olmo_hybrid", "kimi_linear", "falcon_h1"])
def test_gradients_flow_through_a_cache(name):
    """Two calls are as one, though transformers' own layers cannot differentiate them."""
    (stock, fast), ids = pair(name), tokens(1, 9)
    wanted = stock(ids, use_cache=True)
    first = fast(ids[:, :5], use_cache=True)
    second = fast(ids[:, 5:], use_cache=True, **cached(first))
    logits = torch.cat([first.logits, second.logits], 1)
    assert_near(logits, wanted.logits)
    assert_near(cache_contents(second), cache_contents(wanted))
    wanted = gradients(stock, stock(ids, use_cache=False).logits.sin().sum())
    assert_near(gradients(fast, logits.sin().sum()), wanted, 2e-4)


@pytest.mark.parametrize("name", [*KINDS, "falcon_h1_no_norm"])
def test_beam_search_from_left_padding(name):
    ids, mask = tokens(2, 5), torch.tensor([[0, 0, 1, 1, 1], [1] * 5], device=DEVICE)
    options = dict(attention_mask=mask, max_new_tokens=3, num_beams=2, do_sample=False)
    options |= dict(output_logits=True, return_dict_in_generate=True)
    wanted, got = (it.generate(ids * mask, **options) for it in pair(name))
    assert torch.equal(got.sequences, wanted.sequences)
    assert_near(torch.stack(got.logits), torch.stack(wanted.logits))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("rows, form", [(1, "both"), (2, "seq_idx"), (2, "offsets")])
def test_packed_sequences_are_as_if_alone(name, rows, form):
    (stock, fast), lengths, ids = pair(name), [2, 4, 1, 5], tokens(1, 12)
    counts = torch.tensor(lengths, device=DEVICE)
    bounds = {"seq_idx": torch.repeat_interleave(counts).int().view(rows, -1)}
    if form == "offsets":
        del bounds["seq_idx"]
    if form != "seq_idx":
        bounds["cu_seq_lens_q"] = torch.tensor([0, 2, 6, 7, 12], device=DEVICE).int()
    positions = torch.cat([torch.arange(it, device=DEVICE) for it in lengths])
    if name != "mamba2":  # which has no attention to keep apart
        bounds["position_ids"] = positions.view(rows, -1)
    got = fast(ids.view(rows, -1), use_cache=False, **bounds).logits.view(1, 12, -1)
    wanted = [stock(it, use_cache=False).logits for it in ids.split(lengths, 1)]
    wanted = torch.cat(wanted, 1)
    assert_near(got, wanted)
    if rows == 1:
        wanted = gradients(stock, wanted.sin().sum())
        assert_near(gradients(fast, got.sin().sum()), wanted, 2e-4)


@torch.no_grad()
def test_a_packed_batch_neither_continues_a_cache_nor_leaves_one_to_continue():
    _, fast = pair("mamba2")
    ids, labels = tokens(1, 4), torch.tensor([[0, 0, 1, 1]], device=DEVICE).int()
    cache = cached(fast(ids, use_cache=True, seq_idx=labels))
    with pytest.raises(ValueError, match="comes from a packed batch"):
        fast(ids, use_cache=True, **cache)
    cache = cached(fast(ids, use_cache=True))
    with pytest.raises(ValueError, match="holds earlier tokens"):
        fast(ids, use_cache=True, seq_idx=labels, **cache)


@torch.no_grad()
def test_offsets_of_one_sequence_suit_a_cache_and_those_of_padded_rows_are_refused():
    (stock, fast), ids = pair("lfm2"), tokens(2, 4)
    offsets = torch.tensor([0, 4, 7], device=DEVICE).int()
    got = fast(ids[:1], use_cache=True, cu_seq_lens_q=offsets[:2])
    assert_near(cache_contents(got), cache_contents(stock(ids[:1], use_cache=True)))
    with pytest.raises(ValueError, match="several padded rows"):
        fast(ids, attention_mask=torch.ones_like(ids).tril(2), cu_seq_lens_q=offsets)


@torch.no_grad()
def test_bounds_reach_the_layers_of_a_subclass():
    model, ids = pair("mamba2")[0], tokens(1, 4)
    wanted = model(ids[:, 2:]).logits
    model.__class__ = type("Sharded", (type(model),), {})
    labels = torch.tensor([[0, 0, 1, 1]], device=DEVICE).int()
    assert_near(kernfit.accelerate(model)(ids, seq_idx=labels).logits[:, 2:], wanted)


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_a_cache_that_records_its_past_can_be_rolled_back(name):
    ids, found = tokens(1, 9), []
    for model in pair(name):
        keyword = cached(model(ids[:, :3], use_cache=True))
        (cache,) = keyword.values()
        # Early releases keep no states to go back to, and can only drop nothing.
        keeps = hasattr(cache, "get_recurrent_states_to_keep")
        cache.activate_past_recording(
            **{"recurrent_states_to_keep": 2} if keeps else {}
        )
        drafted = model(ids[:, 3:8], use_cache=True, **keyword).logits
        cache.crop(-2 * keeps)
        last = model(ids[:, 8:], use_cache=True, **keyword)
        found.append({"drafted": drafted, "last": last.logits} | cache_contents(last))
    assert_near(found[1], found[0])
