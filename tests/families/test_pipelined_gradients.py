"""The gradients' kernels in Gluon, against float64. On two SMs, a program takes many chunks."""

import pytest
import torch
from conftest import DEVICE
from generating import Project
from operation_calls import BF16, NAN, assert_within, call, evaluate, offsets, truth
from pipelining import NEEDS_HOPPER, PACKAGE, inputs, on_sms
from seeding import seeded as seeded

from kernfit.harness.jobs import find_jobs
from kernfit.harness.sampling import mapped, relative_error
from kernfit.verify.command import compile_jobs, verify

pytestmark = NEEDS_HOPPER
RULE = "gated_delta_rule"
ATTENTION = """families = ["gated_attention"]
targets = ["sm_90"]
[[gated_attention]]
name = "heads"
dtype = "bf16"
K = 128
V = 128
backward = true
"""


def kernel_of(family, arguments):
    fuses = family == RULE and arguments["g"].ndim == 3
    return "fused_gradients" if fuses else "pipelined_gradients"


def pipelined(family, arguments, sms=2):
    with on_sms(sms, family, kernel_of(family, arguments)):
        return evaluate(PACKAGE.function(family), arguments, gradients=True)


def of_one(function, wanted):
    return lambda **every: function(
        **mapped(torch.Tensor.detach, every) | {wanted: every[wanted]}
    )


def arguments_of(kind, B, T, H):
    """The family, and a call of it."""
    family = "ssd" if kind == "ssd" else RULE
    given = call(family, BF16, B=B, T=T, H=H, K=128, V=128 if family == RULE else 64)
    if kind == "kda":
        given["g"] = torch.rand(*given["v"].shape, device=DEVICE) / -5
    return family, given | {"initial_state": None} | (
        {} if family == RULE else {"z": None}
    )


@pytest.mark.parametrize("kind, values", [("delta", "v"), ("kda", "v"), ("ssd", "x")])
def test_packed_sequences_keep_apart(kind, values):
    """One is empty, and tokens in none hold NaN, right after a chunk that is not full."""
    family, given = arguments_of(kind, 1, 600, 1)
    given |= {"cu_seqlens": offsets(2, 453, 453, 570)}
    expected = truth(family, given, gradients=True)
    for it in given.values():
        if getattr(it, "ndim", 0) == 4:
            it[:, 570:] = NAN
    found = pipelined(family, given)
    assert_within(family, found, expected)
    assert not found[f"d_{values}"][:, 570:].any()


def test_heads_of_one_group_in_several_programs():
    _, given = arguments_of("ssd", 1, 70, 17)
    given |= {it: given[it][:, :, :1] for it in "BC"}
    assert_within("ssd", pipelined("ssd", given), truth("ssd", given, gradients=True))


@pytest.mark.parametrize(
    "B, T, HV, sms, segments",
    [(1, 800, 2, 2, 1), (1, 1100, 1, 2, 2), (2, 520, 3, 12, 2), (1, 1030, 3, 8, 2)],
)
def test_a_state_and_its_gradient_pass_through_segments(B, T, HV, sms, segments):
    """Gentle gates, so that a last token reaches the first state. HV heads add to one key head."""
    q, k, v, g, beta = inputs(B, T, HV=HV)
    given = dict(q=q, k=k, v=v, g=g / 30, beta=beta / 8, l2norm=True)
    given["initial_state"] = torch.randn(B, HV, 128, 128, device=DEVICE)
    given["output_final_state"] = True
    with on_sms(sms, RULE, "fused_gradients") as runner:
        found = evaluate(PACKAGE.function(RULE), given, gradients=True)
    assert_within(RULE, found, truth(RULE, given, gradients=True))
    launched = {it.kernel.fn.__name__: it.programs for it in runner.plans[-1].launches}
    assert launched["fused_gradients"] == B * HV * segments


@pytest.mark.parametrize(
    "kind, name",
    [("delta", "q"), ("delta", "beta"), ("kda", "k"), ("kda", "g")]
    + [("ssd", "C"), ("ssd", "dt")],
)
def test_one_gradient_alone(kind, name):
    """A program takes several chunks, with much of its code folded away."""
    family, given = arguments_of(kind, 1, 400 if kind == "delta" else 200, 1)
    given |= {"output_final_state": False}

    with on_sms(2, family, kernel_of(family, given)):
        found = evaluate(of_one(PACKAGE.function(family), name), given, gradients=True)
    expected = truth(family, given, gradients=True)[f"d_{name}"]
    assert relative_error(found[f"d_{name}"], expected) < 2e-2


def test_steep_gates_on_like_keys_keep_their_digits():
    """The shares of q and of k in a decay's gradient nearly cancel."""
    q, k, v, g, beta = inputs(1, 400)
    k = (k + 3 * torch.randn(128, device=DEVICE)).bfloat16()
    given = dict(q=q, k=k, v=v, g=100 * g, beta=2 * beta, l2norm=True)
    found, expected = pipelined(RULE, given), truth(RULE, given, gradients=True)
    assert_within(RULE, found, expected)
    steering = PACKAGE.runtime("steering")
    with steering.steered(steering.Steering({f"{RULE}_backward": "generic"})):
        portable = evaluate(PACKAGE.function(RULE), given, gradients=True)
    ours, theirs = (
        relative_error(it["d_g"], expected["d_g"]) for it in (found, portable)
    )
    assert ours < 1.25 * theirs


def kda_call(gates):
    q, k, v, _, beta = inputs(1, 130, 1, 1)
    g = torch.rand(1, 130, 1, 128, device=DEVICE)
    return dict(q=q, k=k, v=v, g=gates(g), beta=beta, l2norm=True)


@pytest.mark.parametrize("rate", [0, 2.5, 3.8, 6.9, 20, 60, 300])
def test_kda_ends_at_each_level(rate):
    """Only some channels are steep. 2.5 and 3.8 come close to the limits of a mild chunk."""
    steep = torch.arange(128, device=DEVICE) % 9 == 0
    given = kda_call(lambda g: -g * torch.where(steep, rate, 0.01))
    assert_within(RULE, pipelined(RULE, given, 1), truth(RULE, given, gradients=True))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_mild_chunk_leaves_room_for_the_gradients(size):
    given = kda_call(lambda g: g * 0 - 1.28)
    given["v"] *= size
    assert_within(RULE, pipelined(RULE, given, 1), truth(RULE, given, gradients=True))


@pytest.mark.parametrize("gate", [-6, -25])
def test_a_lone_steep_gate_keeps_its_gradients_digits(gate):
    lone = (torch.arange(130, device=DEVICE) % 64 == 20)[:, None, None]
    given = kda_call(lambda g: torch.where(lone, gate, g / -20))
    found, expected = pipelined(RULE, given, 1), truth(RULE, given, gradients=True)
    assert relative_error(found["d_g"][:, 20::64], expected["d_g"][:, 20::64]) < 2e-2


@pytest.mark.parametrize("noise, beta", [(0.003, 0.9), (0.5, 2.0), (30, 1e-7)])
def test_kdas_hard_heads_go_to_float64(noise, beta):
    given = kda_call(lambda g: g * 0) | {"output_final_state": True}
    given["k"] = torch.randn(128, device=DEVICE).bfloat16() + noise * given["k"]
    given["beta"] = torch.full_like(given["beta"], beta)
    with on_sms(1, RULE, "solve_channels"):
        found = evaluate(PACKAGE.function(RULE), given, gradients=True)
    assert_within(RULE, found, truth(RULE, given, gradients=True))


@pytest.mark.parametrize("kind", ["delta", "ssd"])
@pytest.mark.parametrize("edges", [None, (3, 1100, 1100, 1700)])
def test_pipelined_sweeps_carry_a_state_and_its_gradient(kind, edges):
    """Gentle gates, so that a last token reaches the first state."""
    family, given = arguments_of(kind, 1, 1710 if edges else 1100, 1)
    given["initial_state"] = torch.randn(3 if edges else 1, 2, 128, 128, device=DEVICE)
    if kind == "ssd":
        given["A"] /= 300
        given["initial_state"] = given["initial_state"][:, :, :64].contiguous().mT
    else:
        given |= {"g": given["g"] / 100, "beta": given["beta"] / 8}
    given |= {"cu_seqlens": offsets(*edges)} if edges else {}
    with on_sms(8, family, "pipelined_backward_sweeps"):
        found = evaluate(PACKAGE.function(family), given, gradients=True)
    assert_within(family, found, truth(family, given, gradients=True))


@pytest.mark.parametrize("name", ["x", "dt", "initial_state"])
def test_pipelined_sweeps_for_one_gradient(name):
    _, given = arguments_of("ssd", 1, 330, 1)
    given["initial_state"] = torch.randn(1, 2, 64, 128, device=DEVICE).mT
    with on_sms(2, "ssd", "pipelined_backward_sweeps"):
        found = evaluate(of_one(PACKAGE.function("ssd"), name), given, gradients=True)
    expected = truth("ssd", given, gradients=True)[f"d_{name}"]
    assert relative_error(found[f"d_{name}"], expected) < 2e-2


def test_pipelined_sweeps_leave_hard_heads_to_float64():
    q, k, v, g, beta = inputs(1, 520)
    k = torch.randn(128, device=DEVICE).bfloat16() + 0.003 * k
    given = dict(q=q, k=k, v=v, g=g * 0, beta=beta * 0 + 0.9, l2norm=True)
    with on_sms(2, RULE, "pipelined_backward_sweeps"):
        found = evaluate(PACKAGE.function(RULE), given, gradients=True)
    assert_within(RULE, found, truth(RULE, given, gradients=True))


def test_key_heads_without_value_heads_get_zeros():
    q, k, v, g, beta = inputs(1, 70, HV=0)
    with on_sms(2, RULE, "prepare"):
        given = dict(q=q, k=k, v=v, g=g, beta=beta, l2norm=True)
        found = evaluate(PACKAGE.function(RULE), given, gradients=True)
    assert not found["d_q"].any() and not found["d_k"].any()


@pytest.mark.compiles
@pytest.mark.usefixtures("copied_generics")
def test_an_own_entry_of_gated_attention(tmp_path):
    """No built-in one has a decay for each head, or two stages to a head."""
    project = Project(tmp_path, ATTENTION)
    backward = project.generated()["gated_attention_backward/heads.py"]
    assert b"def pipelined_backward_sweeps(" in backward
    jobs = [it for it in find_jobs(project.config) if it.variant == "heads"]
    assert verify(jobs, compile_jobs(jobs, ["sm_90"], 1), as_json=False)
