"""A thousand launches of each of Hopper's schedules, on a GPU that a stream and a process share."""

import subprocess
import sys

import pytest
import torch
from conftest import DEVICE
from operation_calls import BF16, call, evaluate
from pipelining import NEEDS_HOPPER, PACKAGE, inputs, on_sms
from seeding import seeded as seeded
from traffic import Layer, integers

from kernfit.harness.sampling import leaves

pytestmark = [pytest.mark.gpu, NEEDS_HOPPER]
NEIGHBOUR = """
import select, sys, torch
square = torch.randn(2048, 2048, device="cuda")
print(flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    (square @ square).sum().item()
"""


@pytest.fixture(scope="module", autouse=True)
def another_process():
    """SMs are then switched in the middle of a kernel. It ends with its input."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as process:
        assert process.stdout.readline()
        yield
        assert process.poll() is None


def assert_repeats(operation, kernel, run, given, others):
    """Other inputs come between, or stale scratch would hold the right numbers."""
    square, beside = (
        torch.randn(2048, 2048, device=DEVICE).to(BF16),
        torch.cuda.Stream(),
    )
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    with on_sms(sms, operation, kernel):
        first = dict(leaves(run(given)))
    differs = torch.zeros((), dtype=torch.bool, device=DEVICE)
    for _ in range(1000):
        with torch.cuda.stream(beside):
            square @ square
        run(others)
        for name, it in leaves(run(given)):
            differs |= (it != first[name]).any()
    assert not differs


def rule_call(*sizes):
    given = dict(zip("q k v g beta".split(), inputs(*sizes), strict=True))
    return given | dict(l2norm=True, output_final_state=True)


@pytest.mark.parametrize(
    "sizes, kernel",
    [
        ((1, 500, 16, 32), "pipelined_sweep"),
        ((1, 1500, 16, 32), "solve_ahead"),
        ((2, 1000, 16, 32), "solve_ahead"),
        ((16, 500, 8, 16), "fused_sweep"),
        ((4, 1000, 16, 32), "fused_sweep"),
        ((1, 4200, 2, 8), "pipelined_transitions"),
        ((1, 1100, 16, 16, True), "solve_channels_ahead"),
        ((1, 1000, 32, 32, True), "solve_channels_ahead"),
    ],
)
def test_the_delta_rule(sizes, kernel):
    """In the call that is compared, half of a sequence's heads run in float64."""

    def run(given):
        return PACKAGE.function("gated_delta_rule")(**given)

    given = rule_call(*sizes)
    given["k"][-1, :, ::2] = 1 + 0.003 * given["k"][-1, :, ::2]
    assert_repeats("gated_delta_rule", kernel, run, given, rule_call(*sizes))


@pytest.mark.parametrize(
    "kind, rows, way, kernel",
    [
        ("delta", 1, "plain", "solve_ahead"),
        ("delta", 1, "in_place", "solve_ahead"),
        ("delta", 4, "in_place", "fused_sweep"),
        ("delta", 1, "pooled", "prepare_ahead"),
        ("delta", 1, "training", "pipelined_backward_sweeps"),
        ("mamba", 1, "pooled", "pipelined_sweep"),
    ],
)
def test_a_mixer(kind, rows, way, kernel):
    sizes = (16, 32, 128, 128) if kind == "delta" else (8, 128, 128, 64)
    layer, T = Layer(kind, *sizes), 3000 // rows
    layer.function = PACKAGE.function(operation := layer.function.__name__)
    batch = dict(cu_seqlens=integers([0, T]), slots=integers([0]))

    def run(tokens):
        if way in ("plain", "training"):
            given = {"tokens": tokens}
            return evaluate(layer, given, way == "training", torch.Tensor.detach)
        states = layer.pools(rows) if way == "pooled" else layer.own_states(rows)
        return layer(tokens, **states, **batch if way == "pooled" else {}), states

    calls = layer.tokens(T, rows), layer.tokens(T, rows)
    assert_repeats(operation, kernel, run, *calls)


@pytest.mark.parametrize(
    "kind, kernel",
    [
        ("delta", "pipelined_backward_sweeps"),
        ("kda", "pipelined_gradients"),
        ("ssd", "pipelined_backward_sweeps"),
    ],
)
def test_training(kind, kernel):
    family = "ssd" if kind == "ssd" else "gated_delta_rule"

    def new_call():
        if kind == "ssd":
            given = call(family, BF16, B=2, T=1000, H=16, K=128, V=64)
            return given | {"initial_state": None, "z": None}
        tokens = inputs(2, 1000, 16, 32, kind == "kda")
        return dict(zip("q k v g beta".split(), tokens, strict=True), l2norm=True)

    def run(given):
        return evaluate(PACKAGE.function(family), given, True, torch.Tensor.detach)

    assert_repeats(family, kernel, run, new_call(), new_call())
