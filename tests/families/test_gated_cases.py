"""Inputs on which other libraries' gated layers have gone wrong, with the right results.

Unless said otherwise there is one head, and q, k and v are the first basis vector, so that the
state is one number.
"""

import pytest
import torch
from conftest import DEVICE, GPU
from operation_calls import (
    BF16,
    FP16,
    FP32,
    assert_right,
    call,
    full,
    offsets,
    randn,
    reference,
)

from kernfit import ops

SIZE = 32
# As a decoding step, and with idle tokens after it, as a chunk.
both_ways = pytest.mark.parametrize("idle", [0, 20], ids=["step", "chunks"])


def basis(B, T, dtype=FP32):
    x = full((B, T, 1, SIZE), 0, dtype)
    x[..., 0] = 1
    return x


def states(*numbers):
    state = full((len(numbers), 1, SIZE, SIZE), 0)
    state[:, 0, 0, 0] = torch.tensor(numbers)
    return state


def rule(B, T, idle=0, beta=0.5, g=0.0, dtype=FP32, **options):
    """The first number of each result, for the tokens that are not idle."""
    x = basis(B, T + idle, dtype)
    x[:, T:] = 0
    gates = [full((B, T + idle, 1), 0) for _ in range(2)]
    gates[0][:, :T, 0], gates[1][:, :T, 0] = torch.tensor(g), beta
    o, final = ops.gated_delta_rule(x, x, x, *gates, scale=1, **options)
    return (
        o[:, :T, 0, 0].flatten().tolist(),
        final is None or final[:, 0, 0, 0].tolist(),
    )


def near(expected):
    return pytest.approx(expected, rel=2e-5, abs=1e-30)


@both_ways
def test_an_empty_sequence_keeps_its_state(idle):
    given = dict(initial_state=states(7, 7), output_final_state=True)
    o, final = rule(1, 2, idle, cu_seqlens=offsets(0, 0, 2 + idle), **given)
    assert (o, final) == (near([4, 2.5]), near([7, 2.5]))


@both_ways
def test_a_padded_slot_changes_nothing(idle):
    pool = states(7, 7, 7)
    o, _ = rule(2, 1, idle, state=pool, slots=offsets(2, -1))
    assert (o, pool[:, 0, 0, 0].tolist()) == (near([4, 0]), near([7, 7, 4]))


@pytest.mark.parametrize("idle, precision", [(0, None), (20, "split")])
def test_a_gate_is_not_rounded_early(idle, precision):
    x = basis(1, 1 + idle, BF16)
    x[:, 1:] = 0
    logit = full((1, 1 + idle, 1), 0.5, BF16)
    _, final = ops.gated_delta_rule(
        x,
        x,
        x,
        None,
        logit,
        beta_activation="sigmoid",
        output_final_state=True,
        precision=precision,
    )
    assert final[0, 0, 0, 0].item() == near(0.62246)


def test_a_decay_that_would_overflow_if_it_were_factored():
    o, _ = rule(1, 64, g=-6.25)
    assert o[:2] == near([0.5, 0.50048]) and o[-1] == near(0.50048)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("steep", [-3e37, -torch.inf])
def test_a_gate_that_resets(steep, dtype):
    o, _ = rule(1, 8, g=[0, 0, 0, 0, steep, 0, 0, 0], dtype=dtype)
    assert o == near([0.5, 0.75, 0.875, 0.9375] * 2)


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16])
@pytest.mark.parametrize("gates", ["resets", "all steep", "gentle after steep"])
def test_the_gradients_of_steep_gates(gates, dtype):
    arguments = call("gated_delta_rule", dtype, B=1, T=70)
    arguments["beta_activation"] = "sigmoid"
    if gates == "resets":
        arguments["g"][:, ::9] = -torch.inf
    elif gates == "all steep":
        arguments["g"] -= 20
    else:  # not the first token's, or the initial state's gradient is below fp32's range
        arguments["g"][:, 1:25] -= 150
    assert_right("gated_delta_rule", arguments, gradients=True)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("beta", [0, 1e-6])
def test_the_gradient_of_a_beta_of_nothing(beta, dtype):
    arguments = call("gated_delta_rule", dtype, B=1)
    arguments["beta"][:, ::2] = beta
    assert_right("gated_delta_rule", arguments, gradients=True)


@pytest.mark.parametrize("dtype, precision", [(FP16, None), (BF16, "split")])
def test_reflections_that_never_decay(dtype, precision):
    arguments = call("gated_delta_rule", dtype, B=1, T=150) | {"precision": precision}
    arguments |= {"g": None, "beta": torch.full_like(arguments["beta"], 2)}
    assert_right("gated_delta_rule", arguments)


def test_fp16_with_the_largest_beta_of_its_quick_products():
    arguments = call("gated_delta_rule", FP16, B=1, T=150) | {"g": None}
    arguments |= {
        "beta": torch.full_like(arguments["beta"], 20),
        "k": arguments["k"] + 3,
    }
    assert_right("gated_delta_rule", arguments | {"beta_activation": "sigmoid"})


@pytest.mark.parametrize("beta, activation", [(0, None), (-100, "sigmoid")])
def test_a_state_beyond_the_range_of_fp16(beta, activation):
    x, beta = basis(1, 20, FP16), full((1, 20, 1), beta)
    options = dict(
        scale=2**-10, initial_state=states(2**20), beta_activation=activation
    )
    o, _ = ops.gated_delta_rule(x, x, x, None, beta, **options)
    assert o[0, :, 0, 0].tolist() == [1024] * 20


@pytest.mark.parametrize("packed", [False, True])
def test_a_long_sequence_is_split_and_forgets_nothing(packed):
    arguments = call("gated_delta_rule", BF16, B=1, T=1100, K=24, V=8)
    arguments |= {"g": arguments["g"] / 500, "beta": arguments["beta"] / 100}
    arguments |= {"cu_seqlens": offsets(3, 1090)} if packed else {}
    assert_right("gated_delta_rule", arguments)


@pytest.mark.parametrize("size", [16, 32, 64, 96, 128, 256] if GPU else [16, 64, 256])
@pytest.mark.parametrize("dtype", [FP16, BF16] if GPU else [BF16])
def test_gradients_at_each_head_size(size, dtype):
    arguments = call(
        "gated_delta_rule", dtype, B=1, T=128 if GPU else 40, K=size, V=size
    )
    assert_right("gated_delta_rule", arguments, gradients=True)


@pytest.mark.gpu
@both_ways
def test_a_slot_beyond_32_bit_offsets(idle):
    pool = torch.empty(2**21 + 2, 1, SIZE, SIZE, dtype=BF16, device=DEVICE)
    pool[-1] = states(7)[0]
    o, _ = rule(1, 1, idle, state=pool, slots=offsets(len(pool) - 1))
    assert (o, pool[-1, 0, 0, 0].item()) == (near([4]), 4)


def numbers(*values):
    return torch.tensor(values, dtype=FP32, device=DEVICE)


def test_a_gradient_through_a_convolutions_final_state():
    x, state = numbers([[5]]).requires_grad_(), numbers([[1, 2, 3, 4]]).requires_grad_()
    _, final = ops.causal_conv1d(
        x, full((1, 4), 1), initial_state=state, output_final_state=True
    )
    final.backward(numbers([[10, 20, 30, 40]]))
    assert final.flatten().tolist() == [2, 3, 4, 5]
    assert (x.grad.item(), state.grad.flatten().tolist()) == (40, [0, 10, 20, 30])


def test_a_state_wider_than_the_window():
    state = numbers([[1, 2, 3, 4, 5]])
    y, _ = ops.causal_conv1d(numbers([[6]]), numbers([1, 10, 100, 1000]), state=state)
    assert (y.item(), state.flatten().tolist()) == (6543, [2, 3, 4, 5, 6])


def test_a_convolution_with_time_innermost():
    arguments = call("causal_conv1d", T=150)
    arguments["x"] = arguments["x"].mT.contiguous().mT
    assert_right("causal_conv1d", arguments, gradients=True)


def test_groups_in_a_norm():
    x = numbers(1, 1, 3, 3).requires_grad_()
    y = ops.gated_rms_norm(
        x, full((4,), 100), activation="sigmoid", gate_first=True, group_size=2, eps=0
    )
    y[0].backward()
    assert (y.tolist(), x.grad.tolist()) == (
        near([1] * 4),
        pytest.approx([0.5, -0.5, 0, 0]),
    )


@pytest.mark.parametrize("spaced", ["x", "z"])
def test_a_norm_whose_rows_are_unevenly_spaced_in_one_tensor(spaced):
    arguments = dict(x=randn(3, 2, 24), z=randn(3, 2, 24), weight=randn(24))
    arguments[spaced] = randn(3, 5, 24)[:, :2]
    assert_right("gated_rms_norm", arguments, gradients=True)


def test_the_reference_is_the_recurrence():
    given = {
        k: it.double() if torch.is_tensor(it) else it
        for k, it in call("gated_delta_rule", T=70).items()
    }
    o, final = reference("gated_delta_rule")(**given)
    q, k = (given[it] / (given[it].square().sum(-1, True) + 1e-6).sqrt() for it in "qk")
    S = given["initial_state"]
    for t in range(70):
        S = S * given["g"][:, t, :, None, None].exp()
        missing = given["v"][:, t, :, None] - k[:, t, :, None] @ S
        S = S + given["beta"][:, t, :, None, None] * k[:, t, :, :, None] * missing
        torch.testing.assert_close(o[:, t], (q[:, t, :, None] @ S)[:, :, 0] / 22**0.5)
    torch.testing.assert_close(final, S)


def test_more_value_heads_to_a_key_head_than_compile_in_time_are_refused():
    k, v = basis(1, 1), basis(1, 1).expand(1, 1, 257, SIZE)
    gate = full((1, 1, 257), 0.5)
    with pytest.raises(ValueError, match="257 value heads to 1 key .* at most 256"):
        ops.gated_delta_rule(k, k, v, g=-gate, beta=gate)
