"""A call of a new length is decided without planning, and exactly as planning would."""

import json
import os

import pytest
import torch
from conftest import ROOT
from generating import python
from operation_calls import FAMILIES, LENGTH, assert_right, call, forget, randn
from torch_calls import operation

from kernfit import ops
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher, NotSpecialized


@pytest.fixture
def planned(monkeypatch):
    """The operations of the calls that took no shortcut."""
    names, decide = [], Dispatcher._decide

    def noting(self, *args):
        names.append(self.name)
        return decide(self, *args)

    monkeypatch.setattr(Dispatcher, "_decide", noting)
    for family in FAMILIES:
        forget(monkeypatch, operation(family).forward)
    return names


def teach(family, **sizes):
    for length in (21, 23):
        getattr(ops, family)(**call(family, **sizes, **{LENGTH[family]: length}))


@pytest.mark.host
def test_launches_on_an_h100_are_those_of_a_fresh_plan():
    script, config = ROOT / "tests/support/many_lengths.py", ROOT / "kernels.toml"
    printed = python(script, config, 30, 8, env=os.environ | {"TRITON_INTERPRET": "0"})
    counts = json.loads(printed)
    assert set(counts) == {*FAMILIES, *(f"{it}_backward" for it in FAMILIES)}
    for name, (calls, plans) in counts.items():
        assert plans < 0.75 * calls, name


@pytest.mark.parametrize("family", FAMILIES)
def test_the_third_length_is_right_and_not_planned(family, planned):
    teach(family)
    assert_right(family, call(family, **{LENGTH[family]: 25}))
    assert planned == [family] * 2


def test_two_head_sizes_each_keep_their_scale(planned):
    for T in (21, 23, 25):
        for K in (6, 7):
            assert_right("linear_attention", call("linear_attention", T=T, K=K))
    assert len(planned) == 4


def test_a_new_length_is_checked_like_any_call(planned):
    teach("linear_attention")
    arguments = call("linear_attention", T=25)
    with pytest.raises(ValueError, match=r"v has shape \[2, 27, 2, 10\]; expected"):
        ops.linear_attention(**arguments | {"v": randn(2, 27, 2, 10)})


def test_a_state_that_overlaps_only_at_a_new_size_is_refused(planned):
    def step(batch):
        state = randn(64).as_strided((batch, 2, 3), (3, 12, 1))
        ops.diag_ssm(randn(batch, 2, 1), *randn(3, 2, 3), state=state)

    for batch in (2, 3, 4):
        step(batch)
    assert len(planned) == 2
    with pytest.raises(ValueError, match="expected elements that do not overlap"):
        step(5)


def test_a_copy_that_only_a_new_length_needs_is_made(planned):
    arguments = call("sketched_linear")
    for T, room in [(5, 5), (7, 7), (9, 9), (9, 11)]:
        x = randn(3, room, 20)[:, :T]
        assert_right("sketched_linear", arguments | {"x": x})
    assert len(planned) == 2


def test_a_new_length_is_held_to_strictness_and_captured(
    planned, monkeypatch, tmp_path
):
    teach("mul_sum")
    monkeypatch.setenv("KERNFIT_STRICT", "1")
    with pytest.raises(NotSpecialized, match="runs on generic"):
        ops.mul_sum(**call("mul_sum", B=25))
    monkeypatch.setenv("KERNFIT_CAPTURE", str(tmp_path))
    ops.mul_sum(**call("mul_sum", B=27))
    (log,) = tmp_path.iterdir()
    name, facts = json.loads(log.read_text())
    assert (name, facts["batch"], facts["cols"], len(planned)) == ("mul_sum", 27, 7, 2)


def test_a_known_call_with_gradients_serves_torch_func_too():
    x = randn(2, 3).requires_grad_()
    ops.mul_sum(x, x)
    gradient = torch.func.grad(lambda it: (ops.mul_sum(x, x) * it).sum())(randn(2))
    torch.testing.assert_close(gradient, x.square().sum(1))
