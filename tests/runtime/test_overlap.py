"""No argument may share memory with a state, but views of one buffer may interleave."""

import random

import pytest
import torch
from operation_calls import call, forget, full, offsets, tensor_names

from kernfit import ops
from kernfit.kernels._shared.dispatch import repeats
from kernfit.kernels._shared.dispatch.overlap import Layout, overlap
from kernfit.kernels.causal_conv1d.op import OPERATION

HEADS = (2, 2, 22, 10)
STATES = {
    "diag_ssm": {"state": (2, 2, 5)},
    "linear_attention": {"state": (2, 2, 6, 10)},
    "causal_conv1d": {"state": (2, 10, 3)},
    "gated_delta_rule": {"state": HEADS},
    "gated_attention": {"state": HEADS},
    "ssd": {"state": HEADS},
    "selective_scan": {"state": (2, 10, 5)},
    "gated_delta_mixer": {"conv_state": (2, 64, 3), "state": HEADS},
    "ssd_mixer": {"conv_state": (2, 64, 3), "state": HEADS},
}


def within(buffer, like):
    return buffer[: like.numel()].view(like.shape)


@pytest.mark.parametrize("family", STATES)
def test_any_argument_that_lies_in_a_state_is_refused(family):
    given = call(family, **{"L" if family == "diag_ssm" else "T": 1})
    given.pop("initial_state", None)
    given |= {name: full(shape, 0.0) for name, shape in STATES[family].items()}
    buffer = full((2000,), 7.0)
    for state in STATES[family]:
        for other in set(tensor_names(given)) - {state}:
            shared = {it: within(buffer, given[it]) for it in (state, other)}
            with pytest.raises(ValueError, match="shares memory with") as refusal:
                getattr(ops, family)(**given | shared)
            assert {state, other} <= set(str(refusal.value).replace(";", "").split())
    assert buffer.unique().tolist() == [7]


def test_the_halves_of_a_normalized_state_and_slots_count_too():
    x, pool = full((2, 1, 1, 1), 1.0), full((2, 1, 1, 1), 0.0)
    with pytest.raises(ValueError, match="shares memory with"):
        ops.linear_attention(x, x, x, normalize=True, state=(pool, pool))
    with pytest.raises(ValueError, match="slots shares memory with state"):
        ops.linear_attention(x, x, x, state=pool, slots=pool.view(torch.int32).view(2))


def test_a_mixers_states_in_pages_of_one_buffer():
    given, pages = call("ssd_mixer", T=1, K=2, V=2), full((3, 24 + 8), 1.0)
    paged = {
        "conv_state": pages[:, :24].unflatten(1, (8, 3)),
        "state": pages[:, 24:].unflatten(1, (2, 2, 2)),
    }
    apart, slots = {name: it.clone() for name, it in paged.items()}, offsets(2, 0)
    found, expected = (
        {"y": ops.ssd_mixer(**given, **it, slots=slots), **it} for it in (paged, apart)
    )
    torch.testing.assert_close(found, expected)


def step(x, state):
    """The sum of a token and the one before it."""
    return ops.causal_conv1d(x, x.new_ones(4, 2), state=state)[0]


def views(pages, start):
    """In each page, the state is the first four numbers."""
    return pages[:, None, start : start + 4], pages[:, :4, None]


def test_a_repeated_call_is_checked_each_time(monkeypatch):
    monkeypatch.setattr(repeats, "FIRST", 2)
    forget(monkeypatch, OPERATION.forward)
    pages, other = full((2, 12), 1.0), full((2, 12), 1.0)
    for _ in range(2):
        step(views(other, 4)[0], views(pages, 4)[1])
        with pytest.raises(ValueError, match="x shares memory with state"):
            step(*views(pages, 0))
    with monkeypatch.context() as patch:
        patch.delattr(type(OPERATION.forward), "__call__")  # the long way
        for start in (4, 8):
            assert step(*views(pages, start)).unique().tolist() == [2]
    with pytest.raises(ValueError, match="x shares memory with state"):
        step(*views(pages, 0))


def test_a_call_of_a_new_length_is_checked_over_all_of_it():
    buffer = full((64,), 1.0)
    state = buffer[32:36].view(1, 4, 1)
    for length in range(2, 9):
        step(buffer[: 4 * length].view(1, -1, 4), state)
    with pytest.raises(ValueError, match="x shares memory with state"):
        step(buffer[:36].view(1, -1, 4), state)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
)
def test_a_compiled_call_is_checked(backend):
    torch.compiler.reset()
    fast = torch.compile(
        lambda pages, start: step(*views(pages, start)),
        fullgraph=True,
        dynamic=True,
        backend=backend,
    )
    pages = full((2, 12), 1.0)
    with pytest.raises(Exception, match="x shares memory with state"):
        fast(pages, 1)
    assert fast(pages, 4).unique().tolist() == [2]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert fast(full((3, 16), 1.0), 8).unique().tolist() == [2]


@pytest.mark.host
def test_overlap_is_exact():
    chance = random.Random(0)

    def draw():
        dims = range(chance.randint(0, 3))
        shape = tuple(chance.randint(1, 4) for _ in dims)
        strides = tuple(chance.choice([0, 1, 2, 3, 5, 8, 12, 24]) for _ in dims)
        return Layout(shape, strides, chance.choice([2, 4, 8]))

    def covered(layout, start):
        found = set(range(start, start + layout.itemsize))
        for size, stride in zip(layout.shape, layout.strides, strict=True):
            steps = [at * stride * layout.itemsize for at in range(size)]
            found = {byte + it for byte in found for it in steps}
        return found

    outcomes = []
    for _ in range(3000):
        a, b, distance = draw(), draw(), chance.randrange(-40, 40, 2)
        outcomes.append(not covered(a, 0).isdisjoint(covered(b, distance)))
        assert overlap(a, b, distance) == outcomes[-1], (a, b, distance)
    assert 500 < sum(outcomes) < 2500
