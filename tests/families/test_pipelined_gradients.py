"""The gradients' kernel in Gluon, against float64. On two SMs, a program takes many chunks."""

import pytest
import torch
from conftest import DEVICE
from operation_calls import BF16, NAN, assert_within, call, evaluate, offsets, truth
from pipelining import NEEDS_HOPPER, PACKAGE, inputs, on_sms
from seeding import seeded as seeded

from kernfit.harness.sampling import mapped, relative_error

pytestmark = NEEDS_HOPPER
RULE = "gated_delta_rule"


def pipelined(family, arguments):
    with on_sms(2, family, "pipelined_gradients"):
        return evaluate(PACKAGE.function(family), arguments, gradients=True)


def arguments_of(family, B, T, H):
    given = call(family, BF16, B=B, T=T, H=H, K=128, V=128 if family == RULE else 64)
    return given | {"initial_state": None} | ({} if family == RULE else {"z": None})


@pytest.mark.parametrize("family, values", [(RULE, "v"), ("ssd", "x")])
def test_packed_sequences_keep_apart(family, values):
    """One is empty, and tokens in none hold NaN, right after a chunk that is not full."""
    given = arguments_of(family, 1, 230, 2) | {"cu_seqlens": offsets(2, 133, 133, 200)}
    expected = truth(family, given, gradients=True)
    for it in given.values():
        if getattr(it, "ndim", 0) == 4:
            it[:, 200:] = NAN
    found = pipelined(family, given)
    assert_within(family, found, expected)
    assert not found[f"d_{values}"][:, 200:].any()


def test_heads_of_one_group_in_several_programs():
    given = arguments_of("ssd", 1, 70, 17)
    given |= {it: given[it][:, :, :1] for it in "BC"}
    assert_within("ssd", pipelined("ssd", given), truth("ssd", given, gradients=True))


@pytest.mark.parametrize(
    "family, name", [(RULE, "q"), (RULE, "beta"), ("ssd", "C"), ("ssd", "dt")]
)
def test_one_gradient_alone(family, name):
    given = arguments_of(family, 1, 70, 1) | {"output_final_state": False}

    def of_one(function, wanted):
        return lambda **every: function(
            **mapped(torch.Tensor.detach, every) | {wanted: every[wanted]}
        )

    with on_sms(2, family, "pipelined_gradients"):
        found = evaluate(of_one(PACKAGE.function(family), name), given, gradients=True)
    expected = truth(family, given, gradients=True)[f"d_{name}"]
    assert relative_error(found[f"d_{name}"], expected) < 2e-2


def test_steep_gates_on_like_keys_keep_their_digits():
    """The shares of q and of k in a decay's gradient nearly cancel."""
    q, k, v, g, beta = inputs(1, 192)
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


@pytest.mark.gpu
@pytest.mark.parametrize("family", [RULE, "ssd"])
def test_a_thousand_launches_on_a_busy_gpu_give_the_same_bits(family):
    given, beside = arguments_of(family, 2, 1000, 16), torch.cuda.Stream()
    square = torch.randn(2048, 2048, device=DEVICE, dtype=BF16)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    with on_sms(sms, family, "pipelined_gradients"):
        first = evaluate(PACKAGE.function(family), given, True, torch.Tensor.detach)
    differs = torch.zeros((), dtype=torch.bool, device=DEVICE)
    for _ in range(1000):
        with torch.cuda.stream(beside):
            square @ square
        found = evaluate(PACKAGE.function(family), given, True, torch.Tensor.detach)
        for name, it in first.items():
            differs |= (it != found[name]).any()
    assert not differs


def test_key_heads_without_value_heads_get_zeros():
    q, k, v, g, beta = inputs(1, 70, HV=0)
    with on_sms(2, RULE, "prepare"):
        given = dict(q=q, k=k, v=v, g=g, beta=beta, l2norm=True)
        found = evaluate(PACKAGE.function(RULE), given, gradients=True)
    assert not found["d_q"].any() and not found["d_k"].any()
