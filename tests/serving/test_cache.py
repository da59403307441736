"""A cache as an engine handles it, and what the serving call refuses."""

import pytest
import torch
from conftest import DEVICE
from traffic import Layer, integers, spoil

from kernfit import ops

KINDS = pytest.mark.parametrize("kind", ["delta", "mamba"])


def equal(a, b):
    return all(torch.equal(*it) for it in zip(a, b, strict=True))


def test_read_gives_the_bits_that_were_written():
    layer = Layer("kda")
    cache, state = layer.cache(4), torch.randn(3, 2, 24, 10, device=DEVICE)
    state[0, 0, 0, :3] = integers([0x3F808000, 0x3F818000, 0x7F800000]).view(
        torch.float32
    )
    past = layer.randn(3, layer.D, 5)
    spoil({"cache": cache})
    cache.write([2, -1, 0], past, state)
    found = cache.read(integers([2, 4, 0]))
    past[1] = state[1] = 0
    assert equal(found, [past[..., 2:], state])


@KINDS
def test_a_nan_in_a_state_reaches_the_result(kind):
    layer = Layer(kind)
    cache = layer.cache(1)
    past, state = cache.read([0])
    cache.write(
        [0], past, state.view(torch.int32).fill_(0x7FFFFFFF).view(torch.float32)
    )
    assert layer(layer.tokens(1), cache=cache).isnan().all()


@KINDS
def test_a_copy_of_a_row_on_an_engines_pages_is_a_copy_of_the_state(kind):
    layer = Layer(kind)
    own, views, start = layer.cache(1), [], 0
    pages = torch.zeros(3, 2**15, dtype=torch.uint8, device=DEVICE)
    for it in own.tensors:
        views.append(
            pages[:, start : start + it.nbytes]
            .view(it.dtype)
            .unflatten(1, it.shape[1:])
        )
        start += -(-it.nbytes // 16) * 16
    paged, step = own.on(views), layer.tokens(2)
    layer(layer.tokens(5), cache=own, drafts=integers([3]))
    for view, it in zip(views, own.tensors, strict=True):
        view[1] = it[0]
    y = layer(step, cache=paged, slots=integers([1]), accepted=integers([1]))
    assert torch.equal(y, layer(step, cache=own, accepted=integers([1])))
    assert equal(paged.read([1]), own.read([0])) and not pages[::2].any()


@KINDS
@pytest.mark.parametrize("contiguous", [True, False])
def test_the_result_goes_to_out(kind, contiguous):
    layer = Layer(kind)
    tokens = layer.tokens(12)
    batch = dict(cu_seqlens=integers([0, 1, 11]), max_length=10)
    expected = layer(tokens, cache=layer.cache(2), **batch)
    out = torch.full_like(expected.repeat_interleave(2 - contiguous, 1), 7)[
        :, :: 2 - contiguous
    ]
    assert layer(tokens, cache=layer.cache(2), out=out, **batch) is out
    assert torch.equal(out, expected)
    assert torch.equal(layer(tokens, out=out), layer(tokens))


@KINDS
def test_bad_counts_and_cursors_stay_in_their_row(kind):
    layer = Layer(kind)
    cache, batch = layer.cache(5), dict(
        slots=integers([1, 3]), cu_seqlens=integers([0, 3, 14])
    )
    for drafts, accepted, cursor in [
        (99, -99, 2**31 - 1),
        (-99, 99, -(2**31)),
        (7, 0, 9),
    ]:
        cache.tensors[-1][1::2] = cursor
        counts = dict(drafts=integers([drafts] * 2), accepted=integers([accepted] * 2))
        assert layer(layer.tokens(14), cache=cache, **batch, **counts).isfinite().all()
    assert not any(it[::2].any() for it in cache.tensors)


@pytest.mark.parametrize(
    "drafts, accepted, message",
    [
        (
            [0, 3],
            [2, 9],
            r"drafts\[1\] is 3; expected from 0 to the cache's max_drafts, 2",
        ),
        ([2, 0], [2, 9], r"drafts\[0\] is 2; .* the sequence's length, 1"),
        ([0, -1], [2, 9], r"drafts\[1\] is -1"),
        (
            [0, 0],
            [3, 9],
            r"accepted\[0\] is 3; expected from 0 to the 2 drafts of slot 1",
        ),
    ],
)
def test_kernfit_check_names_a_bad_count(monkeypatch, drafts, accepted, message):
    monkeypatch.setenv("KERNFIT_CHECK", "1")
    layer, slots = Layer("delta"), integers([1, 0])
    cache = layer.cache(2, max_drafts=2)
    layer(layer.tokens(3, 2), cache=cache, slots=slots, drafts=integers([2, 0]))
    before = [it.clone() for it in cache.tensors]
    counts = dict(drafts=integers(drafts), accepted=integers(accepted))
    with pytest.raises(ValueError, match=message):
        layer(
            layer.tokens(5),
            cache=cache,
            slots=slots,
            cu_seqlens=integers([0, 1, 5]),
            **counts,
        )
    assert equal(cache.tensors, before)


@KINDS
def test_bad_calls_are_refused_by_name(kind):
    layer, one = Layer(kind, W=6), integers([1])
    cache, pools = layer.cache(1), layer.pools(1)
    refused = {
        "cache is given with conv_state": dict(cache=cache, **pools),
        "cache is tuple": dict(cache=cache.tensors),
        "drafts is given; expected a cache too": dict(drafts=one, **pools),
        "accepted is given; expected a cache too": dict(accepted=one, **pools),
        "fresh is given; expected a cache too": dict(fresh=one.bool()),
        "fresh has dtype int32; expected bool": dict(cache=cache, fresh=one),
        "max_drafts above 0": dict(cache=layer.cache(1, 0), drafts=one),
        "max_length is Tensor": dict(cache=cache, max_length=one),
        "the cache is for float16": dict(
            cache=Layer(kind, W=6, dtype=torch.half).cache(1)
        ),
        r"the cache has .* = \[\d+, 4,": dict(cache=Layer(kind).cache(1)),
        r"the cache has .* 12\]; exp": dict(cache=Layer(kind, W=6, V=12).cache(1)),
        "not compact": dict(cache=layer.cache(1, compact=True), precision="split"),
        "out has shape": dict(cache=cache, out=layer.tokens(3)[1]),
        "out is torch.float32": dict(out=layer.tokens(2)[1].float()),
    }
    for message, keywords in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            layer(layer.tokens(2), **keywords)


@pytest.mark.parametrize(
    "sizes, keywords, message",
    [
        ((0, 1, 1, 8, 8), {}, "rows is 0"),
        (
            (1, 2, 3, 8, 8),
            {},
            "value_heads is 3; expected a multiple of the 2 key_heads",
        ),
        ((1, 1, 1, 8.0, 8), {}, "K is 8.0"),
        ((1, 1, 1, 8, 8), {"max_drafts": 8}, "max_drafts is 8; .* from 0 to 7"),
        ((1, 1, 1, 8, 8), {"width": 9}, "width is 9"),
        ((1, 1, 1, 8, 8), {"dtype": torch.int8}, "dtype is torch.int8"),
    ],
)
def test_bad_caches_are_refused_by_name(sizes, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.delta_cache(*sizes, **keywords)
