"""A trace gives what its function would, or nothing; a stand-in's views are torch's."""

import functools
import operator
import random
from collections import namedtuple
from dataclasses import dataclass
from math import prod
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from kernfit.templates._shared.arithmetic import cdiv, next_power_of_2
from kernfit.templates._shared.tracing import shortcuts
from kernfit.templates._shared.tracing.integers import Untraceable
from kernfit.templates._shared.tracing.views import View

pytestmark = pytest.mark.host
SAMPLED = settings(deadline=None, derandomize=True, database=None)

BINARY = "add sub mul floordiv truediv mod and_ or_ eq ne lt le gt ge".split()
FUNCTIONS = [
    *(getattr(operator, it) for it in BINARY),
    min,
    max,
    cdiv,
    lambda a, b: a << b % 5,
    lambda a, b: a >> b % 5,
    lambda a, b: a ** (b % 5 - 2),
    lambda a, b: -a if b else next_power_of_2(a),
    lambda a, b: a or b,
    lambda a, b: isinstance(a, int) and a > b,
    lambda a, b: len(range(a % 4)) + b,
    lambda a, b: {0: 5, 1: 7}.get(a, b),
    lambda a, b: len(f"{a}") + (b in (2, 3)),
]
LEAVES = st.sampled_from([*"xyz", -3, 0, 1, 2, 16, 0.8, -0.0, True, float("inf")])
TREES = st.recursive(
    LEAVES, lambda it: st.tuples(st.sampled_from(FUNCTIONS), it, it), max_leaves=8
)


def value_of(tree, numbers):
    if isinstance(tree, tuple):
        return tree[0](*(value_of(it, numbers) for it in tree[1:]))
    return numbers["xyz".index(tree)] if isinstance(tree, str) else tree


def served(function, calls):
    """For each call after the first, what a shortcut gave, as a dispatcher would use them."""
    memory, found = shortcuts.Shortcuts(calls[0]), []
    for numbers in calls[1:]:
        try:
            expected = function(numbers)
        except (ArithmeticError, TypeError, AttributeError):
            continue
        found.append(memory.find(numbers))
        if found[-1] is None:
            memory.learn(function, numbers, expected)
        else:
            assert repr(found[-1]) == repr(expected)  # which tells 1 from 1.0 and True
    return found, memory


def test_a_shortcut_gives_its_functions_result():
    answers = []

    @settings(SAMPLED, max_examples=200)
    @given(st.lists(TREES, min_size=1, max_size=3), st.integers(0, 2**32))
    def check(trees, seed):
        chance = random.Random(seed)
        calls = [
            [chance.randint(-4, it) for it in (40, 3, -4 + n // 15)] for n in range(30)
        ]
        found, _ = served(lambda it: [value_of(tree, it) for tree in trees], calls)
        answers.extend(found)

    check()
    assert answers.count(None) < len(answers) / 2


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_operation_is_served(function):
    """`served` compares only the results that a shortcut gives."""
    calls = [[a, b] for a in (5, 6, 7) for b in (3, 4)]
    found, _ = served(lambda it: [function(*it) > 2], calls * 3)
    assert found[-len(calls) :] == [[function(*it) > 2] for it in calls]


def test_one_trace_serves_each_way_through_a_function():
    def launch(numbers):
        T, width = numbers
        return [cdiv(T, 64) * width, T >= 0.8 * 100, T % 16 == 0]

    found, memory = served(launch, [(T, 7) for T in range(1, 500)])
    assert (found.count(None), memory.traces) == (4, 4)
    assert memory.find((1000, 7)) == [112, True, False]
    assert memory.find((1000, 8)) is None


Pair = namedtuple("Pair", "left right")


@dataclass(slots=True)
class Box:
    held: object
    label: str


def test_containers_are_made_anew_and_text_stays_text():
    def build(numbers):
        n, text = numbers[0], "t0'\n{"
        return [Box([1, 2, 3, 4, n, n, text], text), Pair((n,), {text: -n, 0: 1})]

    memory = shortcuts.Shortcuts([1])
    memory.learn(build, [2], build([2]))
    assert [memory.find([3]), memory.find([4])] == [build([3]), build([4])]
    assert type(memory.find([3])[1]) is Pair


@functools.cache
def remembered(*numbers):
    return numbers[0] + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda it: [it[0] + (type(it[0]) is int)],
        lambda it: [torch.empty(it[0]).numel()],
        lambda it: [slice(it[0])],
        lambda it: [it[0].to_bytes(2)],
        lambda it: [remembered(it[0], 0)],
        lambda it: [round(it[0] / 3)],
    ],
)
def test_what_cannot_be_traced_is_not_served_and_soon_not_tried(function):
    found, memory = served(function, [[it] for it in range(100)])
    assert found == [None] * 99 and memory.traces == shortcuts.FREE_TRACES


def test_arithmetic_too_deep_to_write_is_not_served():
    def chain(numbers):
        return [functools.reduce(operator.add, range(1, 5000), numbers[0])]

    assert served(chain, [[1], [2], [3]])[0] == [None, None]


@pytest.mark.parametrize("kind", [ValueError, KeyError, RuntimeError, AssertionError])
def test_another_error_of_a_traced_function_is_raised(kind):
    def broken(numbers):
        raise kind("a fault")

    with pytest.raises(kind, match="a fault"):
        shortcuts.Shortcuts([1]).learn(broken, [2], [2])


@pytest.mark.parametrize("kind", [TypeError, AttributeError])
def test_a_fault_in_writing_a_trace_is_raised(kind, monkeypatch):
    monkeypatch.setattr(shortcuts, "written", mock.Mock(side_effect=kind("a fault")))
    with pytest.raises(kind, match="a fault"):
        shortcuts.Shortcuts([1]).learn(list, [2], [2])


@pytest.mark.parametrize(
    "use",
    [
        len,
        torch.numel,
        lambda x: x * 2,
        lambda x: x.is_contiguous(),
        lambda x: getattr(x, "requires_grad", False),
    ],
)
def test_a_stand_in_is_a_tensor_that_never_answers_wrongly(use):
    view = View((2, 3), (1, 2), torch.float32, torch.device("cpu"), 0)
    assert torch.is_tensor(view) and (view.dim(), view.size(1)) == (2, 3)
    with pytest.raises(Untraceable):
        use(view)


SIZES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4)
VIEWS = {
    "view": lambda x, n, sizes: x.view(*sizes, -1),
    "view whole": lambda x, n, sizes: x.view([*x.shape[:n], prod(x.shape[n:])]),
    "unflatten": lambda x, n, sizes: x.unflatten(n, (2, -1)),
    "expand": lambda x, n, sizes: x.expand(*sizes, -1),
    "permute": lambda x, n, _: x.permute([*range(x.ndim)][n:] + [*range(x.ndim)][:n]),
    "squeeze": lambda x, n, _: x.squeeze(n),
    "new last": lambda x, n, _: x[..., None],
    "index": lambda x, n, _: x[None, :, 0],
    "first": lambda x, n, _: x[n],
    "slice": lambda x, n, _: x[n:],
    "contiguous": lambda x, n, _: x.contiguous(),
}


@settings(SAMPLED, max_examples=400)
@given(SIZES, st.booleans(), st.lists(st.sampled_from(list(VIEWS)), max_size=3), SIZES)
@example([2, 3, 4], False, ["view"], [3, 2])
@example([2, 3, 4], True, ["view"], [3, 2])
def test_a_stand_in_has_torchs_views(shape, gaps, names, sizes):
    x = torch.empty(*shape, 2)[..., 0] if gaps else torch.empty(shape)
    view, start = View(tuple(shape), x.stride(), x.dtype, x.device, 0), x.data_ptr()
    for name in names:
        arguments = len(sizes) - 2, sizes
        try:
            x = VIEWS[name](x, *arguments)
        except (RuntimeError, IndexError):
            break  # a call that raises is never traced
        try:
            view = VIEWS[name](view, *arguments)
        except Untraceable:
            assert x.data_ptr() != start or name in ("first", "slice") or not view.ndim
            break
        assert (view.shape, x.data_ptr()) == (x.shape, start)
        for size, ours, torchs in zip(x.shape, view.stride(), x.stride(), strict=True):
            assert size == 1 or ours == torchs


def test_a_stand_in_is_made_under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        assert View((3,), (1,), torch.float32, torch.device("cpu"), 0).shape == (3,)
