"""The same bits in any company."""

from itertools import accumulate

import pytest
import torch
from conftest import GPU
from traffic import PUBLISHED, Layer, integers, tensors_of

# On a GPU these cross the thresholds at which tilings change.
COMPANIES = [[], [1] * 70, [4, 4, 2100], [300] * 6] if GPU else [[], [1, 4, 20]]


def in_company(layer, store, calls, others, **keywords):
    """A sequence's results and its row, if each of its calls has sequences of these lengths before it."""
    states, results = layer.states(store, len(others) + 1), []
    for tokens in calls:
        lengths = [*others, tokens[0].shape[1]]
        both = zip(layer.tokens(sum(others)), tokens, strict=True)
        y = layer(
            [torch.cat(it, 1) for it in both],
            slots=integers(range(len(lengths))),
            cu_seqlens=integers([0, *accumulate(lengths)]),
            max_length=max(lengths),
            **states | keywords,
        )
        results.append(y[:, sum(others) :])
    return [*results, *(it[-1] for it in tensors_of(states))]


def assert_invariant(kind, store, lengths, **keywords):
    torch.manual_seed(0)
    layer = Layer(kind, *PUBLISHED[kind]) if GPU else Layer(kind)
    calls = [layer.tokens(it) for it in lengths]
    alone, *others = (
        in_company(layer, store, calls, it, **keywords) for it in COMPANIES
    )
    for found in others:
        assert all(map(torch.equal, found, alone))


@pytest.mark.parametrize("kind", PUBLISHED)
def test_short_sequences_on_a_cache(kind):
    assert_invariant(kind, "cache", [8, 1, 5, 4])


@pytest.mark.parametrize("kind", PUBLISHED)
@pytest.mark.parametrize("store", ["cache", "pools"])
def test_all_sequences_when_asked(kind, store):
    assert_invariant(kind, store, [2500 if GPU else 70, 1, 9], batch_invariant=True)
