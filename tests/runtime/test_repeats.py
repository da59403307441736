"""A call that keeps coming takes a way of its own, which no other call can take."""

from types import SimpleNamespace

import pytest
import torch
from conftest import DEVICE
from operation_calls import forget
from torch.autograd import forward_ad

from kernfit import ops
from kernfit.kernels._shared.dispatch import fingerprints, repeats
from kernfit.kernels._shared.launch import launcher
from kernfit.kernels.causal_conv1d.op import OPERATION

FIRST = 2


def full(value, *shape):
    return torch.full(shape, float(value), device=DEVICE)


def taps(gain, channels=4):
    return torch.tensor([[0.0, gain]] * channels, device=DEVICE)


def call(**changes):
    return {"x": full(2, 1, 4, 4), "weight": taps(3)} | changes


def result(arguments):
    return ops.causal_conv1d(**arguments)[0]


@pytest.fixture
def repeat(monkeypatch):
    """Makes a call until it has its own way, and shows that it then takes no other."""
    monkeypatch.setattr(repeats, "FIRST", FIRST)
    forget(monkeypatch, OPERATION.forward)

    def repeated(arguments):
        for _ in range(FIRST):
            result(arguments)
        with monkeypatch.context() as patch:
            patch.delattr(type(OPERATION.forward), "__call__")
            return result(arguments)

    return repeated


def rising():
    return torch.arange(16.0, device=DEVICE).view(1, 4, 4)


OTHERS = {
    "values": lambda: ({"x": rising()}, 3 * rising()),
    "strides": lambda: ({"x": rising().mT}, 3 * rising().mT),
    "shape": lambda: ({"x": rising().view(2, 2, 4)}, 3 * rising().view(2, 2, 4)),
    "dtype": lambda: ({"x": rising().half()}, 3 * rising().half()),
    "alignment": lambda: ({"weight": taps(5, 5)[1:]}, full(10, 1, 4, 4)),
    "negated": lambda: ({"x": rising()._neg_view()}, -3 * rising()),
    "one more tensor": lambda: ({"bias": full(1, 4)}, full(7, 1, 4, 4)),
    "an option": lambda: (
        {"x": full(-99, 1, 4, 4), "activation": "silu"},
        0 * rising(),
    ),
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_call_gets_its_own_result(repeat, other):
    assert repeat(call()).unique().tolist() == [6]
    changes, expected = OTHERS[other]()
    torch.testing.assert_close(result(call(**changes)), expected)


@pytest.mark.parametrize("weight", [None, 3.0, [3.0]])
def test_a_bad_argument_is_still_named(repeat, weight):
    repeat(call())
    with pytest.raises(TypeError, match="weight"):
        result(call(weight=weight))


def test_it_has_its_way_after_a_compiled_call(repeat):
    fingerprints._guards_work.cache_clear()
    torch.compiler.reset()
    fast = torch.compile(
        lambda x: [ops.causal_conv1d(x, x[0, :, :2] + it)[0] for it in range(2)],
        backend="aot_eager",
        fullgraph=True,
    )
    fast(full(2, 1, 4, 4).to(torch.bfloat16))
    assert fingerprints._guards_work.cache_info().currsize == 1
    assert repeat(call()).unique().tolist() == [6]


def test_a_gradient_is_not_lost(repeat):
    weight = taps(3)
    repeat(call(weight=weight))
    assert result(call(weight=weight.requires_grad_())).requires_grad
    with torch.no_grad():
        repeat(call(weight=weight))
    result(call(weight=weight)).sum().backward()
    assert weight.grad.unique().tolist() == [6, 8]
    repeat(call())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        result(call(x=forward_ad.make_dual(rising(), rising())))


def test_a_state_is_changed_and_says_so(repeat):
    state = full(0, 1, 4, 1)
    repeat(call(state=state))
    assert state.unique().tolist() == [2] and state._version == FIRST + 1


def test_the_switches_still_act(repeat, monkeypatch):
    offsets = torch.tensor([0, 9], device=DEVICE)
    repeat(call(cu_seqlens=offsets))
    for variable, words in [("KERNFIT_CHECK", "is 9"), ("KERNFIT_STRICT", "is set")]:
        monkeypatch.setenv(variable, "1")
        with pytest.raises(ValueError, match=words):
            result(call(cu_seqlens=offsets))


@pytest.mark.host
def test_it_launches_what_its_launcher_does(monkeypatch):
    launched, x = [], torch.zeros(4)
    scope = {"current_device": lambda: 0, "current_stream": lambda _: 77}
    scope["empty_on_gpu"] = lambda shape, *_: SimpleNamespace(data_ptr=lambda: shape)
    for name, value in scope.items():
        monkeypatch.setattr(launcher, name, value)
        monkeypatch.setattr(repeats, name, value)
    run = object.__new__(launcher.Launcher)
    run.index, run.layouts = 0, [None, (1000, 0, 0), (2000, 0, 0)]
    addresses = [(4, 1, 0), (6, 3, 0), (7, 4, 256)]
    template = [5, 1, 1, 0, 0, 0.5, 0, 0, None]
    run.steps = [(lambda *args: launched.append(args), None, template, addresses)] * 2
    dispatcher = SimpleNamespace(
        switches=lambda *_: [], signature=SimpleNamespace(stateful=list)
    )
    found = SimpleNamespace(run=run, call=SimpleNamespace(spans=None)), [
        0,
        x.data_ptr(),
    ]
    repeated = repeats._repeat(dispatcher, [None, x], *found)
    for absent, made in (repeated([None, x]), run([None, x], found[1])):
        assert absent is None and made.data_ptr() == 1000
    assert launched == [(5, 1, 1, 77, x.data_ptr(), 0.5, 1000, 2256, None)] * 4


def test_the_memory_is_bounded(repeat, monkeypatch):
    monkeypatch.setattr(repeats, "MOST_KEYS", 2)
    for length in range(1, 5):
        result(call(x=full(2, 1, length, 4)))
    assert len(OPERATION.forward.repeats) <= 2
    for step in range(2, 4 + repeats.MOST_ALIKE):
        for _ in range(2 * FIRST):
            result(call(x=full(2, 1, 5 * step, 4)[:, ::step]))
    kept = max(len(it.repeats) for it in OPERATION.forward.repeats.values())
    assert kept == repeats.MOST_ALIKE
