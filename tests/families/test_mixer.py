"""What fusing the layer promises: one launch a step, continued states, and little kept."""

import pytest
import torch
from conftest import ROOT
from operation_calls import BF16, NAN, call, full, offsets, truth

from kernfit import ops
from kernfit.harness.cases import typical_case
from kernfit.harness.jobs import find_jobs
from kernfit.harness.sampling import relative_error
from kernfit.verify.subject import Subject

NAME, TOKENS = "gated_delta_mixer", ("qkv", "z", "a", "b")


def between(arguments, start, stop):
    return arguments | {it: arguments[it][:, start:stop] for it in TOKENS}


def pools(rows, width=4):
    return dict(conv_state=full((rows, 64, width), 0), state=full((rows, 2, 22, 10), 0))


@pytest.mark.parametrize("width", [3, 4, 6])
def test_prefill_and_steps_continue_one_another(width):
    arguments, states = call(NAME, T=50), pools(2, width)
    cuts = [0, 2, 37, 38, 41, 50]
    parts = [
        ops.gated_delta_mixer(**between(arguments, *it), **states)
        for it in zip(cuts, cuts[1:], strict=False)
    ]
    assert relative_error(torch.cat(parts, 1), truth(NAME, arguments)["out"]) < 1e-4


@pytest.mark.parametrize("T, V", [(1, 10), (20, 10), (20, 70)])
def test_padding_is_zero_whatever_it_holds(T, V):
    arguments = call(NAME, T=T, V=V)
    expected = truth(NAME, arguments)["out"]
    for it in TOKENS:
        arguments[it][0] = NAN
    states = dict(conv_state=full((3, 44 + 2 * V, 4), 0), state=full((3, 2, 22, V), 0))
    y = ops.gated_delta_mixer(**arguments, **states, slots=offsets(-1, 1))
    assert not y[0].any() and relative_error(y[1], expected[1]) < 1e-4
    assert all(it[1].any() and not it[::2].any() for it in states.values())


def test_compiled_steps_change_their_states():
    arguments, ours, theirs = call(NAME, T=1), pools(2), pools(2)
    step = torch.compile(ops.gated_delta_mixer, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert step(**arguments, **ours).equal(
            ops.gated_delta_mixer(**arguments, **theirs)
        )
    assert all(ours[it].equal(theirs[it]) and ours[it].any() for it in ours)


@pytest.mark.host
@pytest.mark.parametrize(
    "given", [dict(B=64, T=1), dict(B=1, T=64, packed=True, edges=65)]
)
def test_a_decoding_step_is_one_launch(given):
    jobs = find_jobs(ROOT / "kernels.toml", families=[NAME])
    subject = Subject(next(it for it in jobs if it.family == NAME and it.shard == 0))
    case = typical_case(
        subject.source.spec, {}, given | dict(in_place=True, remembers=True)
    )
    plan = subject.planner(case)(subject.card("sm_90", 132, 227 * 1024))
    assert len(plan.launches) == 1 and not plan.workspace


@pytest.mark.parametrize("family, extra", [(NAME, 1), ("gated_delta_rule", 0)])
def test_training_keeps_the_inputs_and_at_most_one_output(family, extra):
    arguments, kept = call(family, BF16), []
    inputs = [it.requires_grad_() for it in arguments.values() if torch.is_tensor(it)]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: kept.append(it), lambda _: None
    ):
        getattr(ops, family)(**arguments)
    output = 2 * 21 * 2 * 10 * 2
    assert (
        sum(it.nbytes for it in kept)
        == sum(it.nbytes for it in inputs) + extra * output
    )


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(key_heads=4), "as many for q as for k in each of 4 key heads"),
        (dict(key_heads=0), "key_heads is 0"),
        (dict(key_heads=11), "a multiple of the 11 key heads"),
        (dict(slots=torch.tensor([0, 1])), "expected state or conv_state too"),
        (dict(conv_state=torch.zeros(2, 64, 2)), "conv_state holds 2 inputs"),
    ],
)
def test_a_bad_call_names_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        ops.gated_delta_mixer(**call(NAME) | change)
