"""Each architecture, accelerated, against transformers' PyTorch path."""

import pytest
import torch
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


@torch.no_grad()
def test_a_limit_on_the_step_size_holds_in_decoding():
    (stock, fast), ids = pair("nemotron_h"), tokens(1, 4)
    for model in (stock, fast):
        model.model.layers[0].mixer.time_step_limit = (0.0, 0.1)
    got = fast(ids[:, 3:], **cached(fast(ids[:, :3], use_cache=True))).logits
    assert_near(got, stock(ids).logits[:, 3:])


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
