"""What only a mixer's pipelines do: convolve v in the sweep, and change a state in place."""

from itertools import accumulate

import pytest
import torch
from generating import Project
from operation_calls import evaluate
from pipelining import NEEDS_HOPPER, PACKAGE, on_sms
from seeding import seeded as seeded
from traffic import Layer, integers

from kernfit.harness.sampling import relative_error

pytestmark = NEEDS_HOPPER
INVARIANT = """families = ["gated_delta_mixer"]
[[gated_delta_mixer]]
name = "invariant"
dtype = "bf16"
K = 128
V = 128
batch_invariant = true
"""


def layer_of(kind, HV, **keywords):
    layer = Layer(kind, 1, HV, 128, 64 if kind == "mamba" else 128, **keywords)
    layer.function = PACKAGE.function(layer.function.__name__)
    return layer


def convolves_in_its_sweep(runner):
    launches = [it for plan in runner.plans for it in plan.launches]
    named = (zip(it.kernel.arg_names, it.args, strict=True) for it in launches)
    return any(dict(it).get("CONVOLVES_V") for it in named)


def random_states(layer, rows):
    return {name: it.normal_() for name, it in layer.own_states(rows).items()}


def errors_in_place(layer, tokens, states, **keywords):
    """Of the result, of the convolution's state, and of each row of the state."""
    wide = {name: it.double() for name, it in states.items()}
    expected = layer.truth(tokens, **wide, **keywords)
    found = layer(tokens, **states, **keywords), states["conv_state"], *states["state"]
    return [*map(relative_error, found, (expected, wide["conv_state"], *wide["state"]))]


@pytest.mark.parametrize("kind, HV, sms", [("delta", 1, 16), ("mamba", 2, 8)])
def test_no_window_reaches_into_another_sequence(kind, HV, sms):
    """One is empty, one is NaN, and no sequence has the last tokens."""
    layer, lengths = layer_of(kind, HV), [70, 0, 3, 641]
    tokens = layer.tokens(sum(lengths) + 5)
    batch = dict(
        cu_seqlens=integers([0, *accumulate(lengths)]), output_final_state=True
    )
    expected, final = layer.truth(tokens, **batch)
    tokens[0][:, 70:73] = tokens[0][:, -5:] = torch.nan
    with on_sms(sms, layer.function.__name__) as runner:
        y, state = layer(tokens, **batch)
    assert convolves_in_its_sweep(runner)
    for kept in (slice(70), slice(73, None)):
        assert relative_error(y[:, kept], expected[:, kept]) < 1e-2
    assert relative_error(state[[0, 3]], final[[0, 3]]) < 1e-2


@pytest.mark.parametrize("kind, sms", [("delta", 8), ("mamba", 3)])
def test_the_first_tokens_continue_the_convolutions_state(kind, sms):
    """Its inputs are large, so that those tokens are most of the state."""
    layer = layer_of(kind, 2, log_rates=(-12, -12))
    states = random_states(layer, 1)
    states["conv_state"] *= 30
    with on_sms(sms, layer.function.__name__) as runner:
        errors = errors_in_place(layer, layer.tokens(130), states)
    assert convolves_in_its_sweep(runner) and max(errors) < 1e-2


def test_listed_sequences_continue_theirs():
    """A step takes the second, and the third is shorter than a run of tokens and a window."""
    layer, edges = layer_of("mamba", 2, log_rates=(-12, -12)), [0, 300, 301, 311]
    pools = layer.pools(4)
    pools["conv_state"].normal_(std=30)
    batch = dict(cu_seqlens=integers(edges), slots=integers([3, 0, 1]))
    with on_sms(4, "ssd_mixer") as runner:
        errors = errors_in_place(layer, layer.tokens(311), pools, **batch)
    assert convolves_in_its_sweep(runner) and max(errors) < 1e-2


@pytest.mark.parametrize(
    "sms, kernel", [(2, "fused_sweep"), (5, "solve_ahead"), (8, "solve_ahead")]
)
def test_a_head_in_float64_starts_from_the_state_that_was_overwritten(sms, kernel):
    """Only the second row has nearly equal keys."""
    layer = layer_of("delta", 1, log_rates=(-12, -12))
    tokens, states = layer.tokens(300, batch=2), random_states(layer, 2)
    tokens[0][1, :, 128:256] = layer.randn(128) + 0.003 * layer.randn(300, 128)
    tokens[3] += 3
    with on_sms(sms, "gated_delta_mixer", kernel):
        *others, second = errors_in_place(layer, tokens, states)
    assert second < 1e-3 < others[-1] and max(others) < 1e-2


@pytest.mark.parametrize("hard", [False, True])
def test_the_backward_sweep_convolves_v_again(hard):
    layer = layer_of("delta", 2, log_rates=(-12, -1))
    tokens = layer.tokens(530)
    if hard:
        tokens[0][..., 128:256] = layer.randn(128) + 0.003 * layer.randn(1, 530, 128)
    upstream = torch.randn_like(tokens[1])

    def gradients(function):
        return evaluate(function, {"tokens": tokens}, True, lambda y: upstream.to(y))

    def truth(tokens):
        wide = (it.double() for it in (*tokens, *layer.weights))
        return layer.reference(*wide, **layer.options)

    with on_sms(2, "gated_delta_mixer", "pipelined_backward_sweeps") as runner:
        found = gradients(layer)
    assert convolves_in_its_sweep(runner)
    for name, expected in gradients(truth).items():
        assert relative_error(found[name], expected) < 2e-2, name


@pytest.mark.host
@pytest.mark.usefixtures("copied_generics")
def test_a_batch_invariant_entry_has_no_schedule_that_the_batch_chooses(tmp_path):
    files = Project(tmp_path, INVARIANT).generated()
    source = files["gated_delta_mixer/invariant.py"]
    assert b"def sweep(" in source and b"gluon.jit" not in source
