"""A padded token changes no state, wherever it is. The stock model on unpadded rows is right."""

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
    tensor,
    tokens,
)


def in_calls(model, ids, mask, cuts, **cache):
    """The real tokens' logits, from calls that continue one cache, and the last output."""
    found = []
    for start, stop in zip([0, *cuts], cuts, strict=False):
        part, so_far = ids[:, start:stop], mask[:, :stop]
        output = model(part, attention_mask=so_far, use_cache=True, **cache)
        cache = cached(output)
        found.append(output.logits)
    return torch.cat(found, 1)[mask.bool()], output


def unpadded(model, ids, mask, **keywords):
    """For rows with as many real tokens as each other."""
    return model(ids[mask.bool()].view(len(ids), -1), **keywords)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_after_a_prefill_before_a_token_and_as_a_step(name):
    (stock, fast), ids = pair(name), tokens(2, 8)
    mask = tensor([[1, 1, 1, 0, 0, 1, 0, 1], [0, 1, 0, 1, 1, 0, 1, 1]])
    got, last = in_calls(fast, ids, mask, [5, 6, 8])
    wanted = unpadded(stock, ids, mask, use_cache=True)
    assert_near(got, wanted.logits.flatten(0, 1))
    held, right = cache_contents(last), cache_contents(wanted)
    assert held.pop("count", 8) == 8
    right.pop("count", None)
    assert_near(held, right)


@pytest.mark.parametrize("name", [*KINDS, "falcon_h1_no_norm"])
def test_gradients_flow_through_a_padded_cache(name):
    (stock, fast), ids = pair(name), tokens(2, 6)
    mask = tensor([[1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1]])
    got, _ = in_calls(fast, ids, mask, [2, 5, 6])
    wanted = unpadded(stock, ids, mask, use_cache=False).logits.flatten(0, 1)
    assert_near(got, wanted)
    wanted = gradients(stock, wanted.sin().sum())
    assert_near(gradients(fast, got.sin().sum()), wanted, 2e-4)


@pytest.mark.parametrize(
    "name, options",
    [
        ("qwen3_5", dict(num_beams=2)),
        ("mamba2", dict(num_beams=2)),
        ("lfm2", dict(cache_implementation="static", disable_compile=True)),
    ],
)
def test_generating_from_left_padding(name, options):
    (stock, fast), ids = pair(name), tokens(2, 5)
    mask = tensor([[0, 0, 0, 1, 1], [1] * 5])
    options = options | dict(max_new_tokens=2, do_sample=False)
    options |= dict(output_logits=True, return_dict_in_generate=True)
    got = fast.generate(ids * mask, attention_mask=mask, **options)
    for row, logits in enumerate(torch.stack(got.logits).chunk(2, 1)):
        wanted = stock.generate(ids[row, mask[row].bool()][None], **options)
        assert_near(logits, torch.stack(wanted.logits))


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid"])
@torch.no_grad()
def test_a_cache_that_records_its_past_takes_only_left_padding(name):
    (stock, fast), ids = pair(name), tokens(1, 6)
    mask = tensor([[0, 0, 1, 1, 1, 1]])
    keyword = cached(fast(ids[:, :1], use_cache=True))
    (cache,) = keyword.values()
    cache.reset()
    cache.activate_past_recording()
    got, _ = in_calls(fast, ids, mask, [4, 6], **keyword)
    assert_near(got, unpadded(stock, ids, mask).logits[0])
    with pytest.raises(ValueError, match="could not be rolled back over it"):
        fast(ids[:, :2], attention_mask=tensor([[1] * 6 + [0, 1]]), **keyword)
