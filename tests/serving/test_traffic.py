"""Requests that arrive, are prefilled in pieces, decode, draft and leave, against float64."""

import pytest
import torch
from conftest import GPU, ROOT
from seeding import seeded as seeded
from traffic import (
    MAX_DRAFTS,
    PUBLISHED,
    TOLERANCE,
    Layer,
    integers,
    serve,
    spoil,
    tensors_of,
)

from kernfit.harness.loading import load_package
from kernfit.harness.running import Runner
from kernfit.harness.sampling import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    "kind, store, dtype, sizes",
    [
        ("delta", "cache", BF16, {}),
        ("delta", "undrafted", BF16, {}),
        ("delta", "cache", FP16, dict(H=2, HV=4, W=6)),
        ("olmo", "cache", BF16, dict(K=72, V=70, HV=1)),
        ("kda", "cache", BF16, {}),
        ("kda", "cache", FP32, dict(HV=1, W=2)),
        ("mamba", "compact", BF16, dict(HV=3)),
        ("mamba", "cache", FP32, {}),
        ("delta", "pools", FP32, dict(V=70)),
        ("kda", "pools", BF16, {}),
        ("mamba", "pools", FP32, {}),
    ],
)
def test_random_traffic(kind, store, dtype, sizes):
    errors = serve(Layer(kind, dtype=dtype, **sizes), store, seed=1, calls=20)
    assert max(errors.values()) < TOLERANCE[dtype]


@pytest.mark.skipif(GPU, reason="watches the interpreter")
@pytest.mark.parametrize("kind, store", [("delta", "undrafted"), ("mamba", "compact")])
def test_no_program_reads_what_another_writes(kind, store):
    """On so many SMs each value head has a program, and they share their key head's rings."""
    package, layer = load_package(ROOT / "generated"), Layer(kind)
    layer.function = getattr(package.module("ops"), layer.function.__name__)
    steering, gpu = package.runtime("steering"), package.runtime("gpu").Gpu
    runner = Runner(package, layer.function.__name__, whole=True)
    watched = steering.Steering({}, backend=runner, gpu=gpu("any", 132, 99 * 1024))
    with steering.steered(watched):
        errors = serve(layer, store, seed=3, calls=16, prompts=(1, 3, 7, 12))
    assert runner.plans and max(errors.values()) < TOLERANCE[BF16]


@pytest.mark.gpu
@pytest.mark.parametrize("store", MAX_DRAFTS)
@pytest.mark.parametrize("kind", PUBLISHED)
def test_random_traffic_at_published_sizes(kind, store):
    layer, prompts = Layer(kind, *PUBLISHED[kind]), (1, 5, 9, 100, 1500)
    errors = serve(layer, store, seed=2, calls=150, rows=48, prompts=prompts)
    assert max(errors.values()) < TOLERANCE[BF16]


def decode(layer, tokens, span):
    """The errors of the last quarter's results and of the state, after calls of `span` tokens."""
    cache, T = layer.cache(1), tokens[0].shape[1]
    batch = dict(slots=integers([0]), cu_seqlens=integers([0, span]), max_length=span)
    calls = ([x[:, t : t + span] for x in tokens] for t in range(0, T, span))
    y = torch.cat([layer(it, cache=cache, **batch) for it in calls], 1)
    expected, state = layer.truth(tokens, output_final_state=True)
    late = slice(3 * T // 4, None)
    return max(
        relative_error(y[:, late], expected[:, late]),
        relative_error(cache.read([0])[1], state),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PUBLISHED)
def test_20000_steps_under_a_slow_decay_do_not_drift(kind):
    layer = Layer(kind, 1, 2, *PUBLISHED[kind][2:], log_rates=(-12, -7))
    assert decode(layer, layer.tokens(20_000), 1) < 1e-2


@pytest.mark.parametrize(
    "kind, spread, b", [("delta", 0.03, 3), ("delta", 0, 6), ("olmo", 0, 5)]
)
def test_steps_hold_their_tolerance_on_nearly_equal_keys(kind, spread, b):
    layer, T = Layer(kind, 1, 1, 128, 128, log_rates=(-12, -12)), 4096 if GPU else 96
    qkv, z, a, _ = layer.tokens(T)
    qkv[..., 128:256] = layer.randn(128) + spread * layer.randn(1, T, 128)
    assert decode(layer, [qkv, z, a, torch.full_like(a, b)], 3 if T == 96 else 4) < 1e-2


@pytest.mark.parametrize("kind", ["delta", "mamba"])
@pytest.mark.parametrize("T", [4, 13])
def test_drafts_of_a_batch_that_is_not_packed(kind, T):
    layer = Layer(kind, dtype=FP32)
    cache, first, second = layer.cache(2), layer.tokens(T, 2), layer.tokens(11, 2)
    layer(first, cache=cache, drafts=integers([3, 2]))
    y = layer(second, cache=cache, accepted=integers([0, 1]))
    for row, kept in enumerate([T - 3, T - 1]):
        both = [
            torch.cat([a[:, :kept], b], 1) for a, b in zip(first, second, strict=True)
        ]
        assert relative_error(y[row], layer.truth(both)[row, kept:]) < 1e-4


@pytest.mark.parametrize(
    "kind, store, sizes",
    [
        ("delta", "cache", {}),
        ("delta", "pools", {}),
        ("delta", "pools", dict(HV=1, K=130, V=130)),
        ("mamba", "cache", {}),
        ("mamba", "pools", {}),
    ],
)
def test_a_fresh_sequence_without_a_token_is_left_empty(kind, store, sizes):
    layer = Layer(kind, **sizes)
    states, batch = layer.states(store, 2), {"cu_seqlens": integers([0, 0, 1])}
    spoil(states)
    layer(layer.tokens(1), fresh=integers([1, 1], torch.bool), **batch, **states)
    held = states["cache"].read([0]) if store == "cache" else tensors_of(states)
    assert not any(it[0].any() for it in held)


def test_exact_and_fast_calls_take_turns_on_one_cache():
    layer = Layer("delta")
    cache, tokens = layer.cache(1), layer.tokens(12)
    spoil({"cache": cache})
    results = [
        layer(
            [x[:, t : t + 3] for x in tokens],
            cache=cache,
            fresh=integers([t == 0], torch.bool),
            precision="split" if t % 2 else None,
        )
        for t in range(0, 12, 3)
    ]
    assert relative_error(torch.cat(results, 1), layer.truth(tokens)) < 1e-2
