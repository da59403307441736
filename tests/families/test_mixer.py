"""What fusing a layer promises: few launches a step, continued states, and little kept."""

import pytest
import torch
from conftest import ROOT
from operation_calls import (
    BF16,
    NAN,
    call,
    full,
    offsets,
    randn,
    reference,
    token_names,
    truth,
    widened,
)

from kernfit import ops
from kernfit.harness.cases import typical_case
from kernfit.harness.jobs import find_jobs
from kernfit.harness.sampling import mapped, relative_error
from kernfit.kernels._shared.dispatch.steering import Steering, steered
from kernfit.kernels._shared.launch.launcher import allocate
from kernfit.verify.subject import Subject

NAME = "gated_delta_mixer"


def layer(kind, **sizes):
    """A family and a call of it."""
    if kind != "kda":
        return kind, call(kind, **sizes)
    arguments = call(NAME, **sizes)
    gates = dict(a=randn(*arguments["a"].shape, 22), dt_bias=randn(2, 22))
    return NAME, arguments | gates | dict(activation="sigmoid")


def between(arguments, start, stop):
    return arguments | {
        it: arguments[it][:, start:stop] for it in token_names(arguments)
    }


def pools(rows, width=4):
    return dict(conv_state=full((rows, 64, width), 0), state=full((rows, 2, 22, 10), 0))


@pytest.mark.parametrize(
    "kind, width", [(NAME, 3), (NAME, 6), ("kda", 4), ("ssd_mixer", 4)]
)
def test_prefill_and_steps_continue_one_another(kind, width):
    (family, arguments), states = layer(kind, T=50), pools(2, width)
    cuts = [0, 2, 37, 38, 41, 50]
    parts = [
        getattr(ops, family)(**between(arguments, *it), **states)
        for it in zip(cuts, cuts[1:], strict=False)
    ]
    assert relative_error(torch.cat(parts, 1), truth(family, arguments)["out"]) < 1e-4


@pytest.mark.parametrize("family", [NAME, "ssd_mixer"])
@pytest.mark.parametrize(
    "given, lacking", [("state", "conv_state"), ("conv_state", "state")]
)
def test_half_a_state_is_refused(family, given, lacking):
    with pytest.raises(ValueError, match=f"^{given} is given without {lacking}"):
        getattr(ops, family)(**call(family, T=1), **{given: pools(2)[given]})


@pytest.mark.parametrize(
    "kind, T, edges",
    [(NAME, 1, ()), ("kda", 9, ()), (NAME, 9, (0, 3, 3, 8)), ("ssd_mixer", 9, (0, 8))],
)
def test_the_final_state_has_gradients(kind, T, edges):
    family, arguments = layer(kind, B=1, T=T)
    inputs = [it.requires_grad_() for it in arguments.values() if torch.is_tensor(it)]
    arguments |= dict(cu_seqlens=offsets(*edges) if edges else None)
    found = []
    for run, given in [
        (getattr(ops, family), arguments),
        (reference(family), mapped(torch.Tensor.double, arguments)),
    ]:
        given["cu_seqlens"] = arguments["cu_seqlens"]
        y, final = run(**given, output_final_state=True)
        loss = y.sin().sum() + final.sin().sum()
        found.append([y, final, *torch.autograd.grad(loss, inputs)])
    for got, wanted in zip(*found, strict=True):
        assert (got - wanted).norm() <= 2e-4 * wanted.norm() + 1e-9


@pytest.mark.parametrize("family", [NAME, "ssd_mixer"])
@pytest.mark.parametrize("T, V", [(1, 10), (20, 10), (20, 70)])
def test_padding_is_zero_whatever_it_holds(T, V, family):
    arguments = call(family, T=T, V=V)
    expected = truth(family, arguments)["out"]
    for it in token_names(arguments):
        arguments[it][0] = NAN
    states = dict(conv_state=full((3, 44 + 2 * V, 4), 0), state=full((3, 2, 22, V), 0))
    y = getattr(ops, family)(**arguments, **states, slots=offsets(-1, 1))
    assert not y[0].any() and relative_error(y[1], expected[1]) < 1e-4
    assert all(it[1].any() and not it[::2].any() for it in states.values())


@pytest.mark.parametrize("key_heads, kda", [(1, False), (2, False), (2, True)])
def test_steps_that_share_a_head_continue_their_rows_of_a_pool(key_heads, kda):
    channels = (2 * key_heads + 2) * 128
    arguments = call(NAME, BF16, T=4, K=128, V=128) | dict(
        qkv=randn(2, 4, channels, dtype=BF16),
        conv_weight=randn(channels, 4, dtype=BF16) / 2,
        key_heads=key_heads,
        dt_bias=randn(2, dtype=BF16),
        slots=offsets(-1, 2),
    )
    if kda:
        arguments |= dict(a=randn(2, 4, 2, 128, dtype=BF16), dt_bias=randn(2, 128))
        arguments |= dict(activation="sigmoid")
    ours = dict(
        conv_state=randn(3, channels, 4, dtype=BF16), state=randn(3, 2, 128, 128)
    )
    theirs = {name: it.double() for name, it in ours.items()}
    expected = reference(NAME)(**mapped(widened, arguments), **theirs)
    steps = [
        mapped(torch.Tensor.contiguous, between(arguments, t, t + 1)) for t in range(4)
    ]
    assert launched(steps[0] | ours) == ["cluster_step"]
    y = torch.cat([ops.gated_delta_mixer(**it, **ours) for it in steps], 1)
    assert not y[0].any() and relative_error(y[1], expected[1]) < 4e-3
    assert ours["conv_state"].double().equal(theirs["conv_state"])
    assert relative_error(ours["state"], theirs["state"]) < 1e-5


def launched(arguments):
    names = []

    def backend(plan, device):
        names.extend(it.kernel.fn.__name__ for it in plan.launches)
        return lambda *_: allocate(plan, device)

    with steered(Steering(backend=backend)):
        ops.gated_delta_mixer(**arguments)
    return names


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
@pytest.mark.parametrize(
    "family, flags, launches",
    [(NAME, {}, 1), (NAME, {"per_channel": True}, 1), ("ssd_mixer", {}, 2)],
)
def test_the_launches_of_a_decoding_step(given, family, flags, launches):
    jobs = find_jobs(ROOT / "kernels.toml", families=[family])
    subject = Subject(next(it for it in jobs if it.family == family and it.shard == 0))
    case = typical_case(
        subject.source.spec, {}, given | flags | dict(in_place=True, remembers=True)
    )
    plan = subject.planner(case)(subject.gpu("sm_90", 132, 227 * 1024))
    assert len(plan.launches) == launches and (launches > 1 or not plan.workspace)


@pytest.mark.parametrize(
    "family, extra",
    [(NAME, 1), ("ssd_mixer", 0), ("gated_delta_rule", 0), ("gated_attention", 0)],
)
def test_training_keeps_the_inputs_and_at_most_one_output(family, extra):
    arguments, kept = call(family, BF16), []
    if "D" in arguments:  # or else it is kept as a view of this shape
        arguments["D"] = randn(2, 10)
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
        (dict(slots=offsets(0, 1)), "expected state and conv_state too"),
        (pools(2, 2), "conv_state holds 2 inputs"),
        (pools(2) | dict(output_final_state=True), "output_final_state is set with"),
    ],
)
def test_a_bad_call_names_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        ops.gated_delta_mixer(**call(NAME) | change)
