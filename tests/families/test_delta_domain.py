"""The delta rule holds its tolerance for 0 ≤ β ≤ 2, any decay and any keys, with no option."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, GPU

from kernfit import ops
from kernfit.harness.sampling import relative_error
from kernfit.templates._declarations.recurrences import TOLERANCE
from kernfit.templates.gated_delta_mixer import reference as mixer
from kernfit.templates.gated_delta_rule.reference import reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LONG = 32768 if GPU else 2048


def tokens(T, spread, beta, dtype, heads=1, K=128, V=32, kda=False):
    """q, k, v, g and β, with keys within `spread` of one another and no decay."""
    torch.manual_seed(0)
    q, noise = torch.randn(2, 1, T, heads, K)
    k = noise if spread is None else torch.randn(heads, K) + spread * noise
    g = torch.zeros(1, T, heads, *[K] * kda)
    drawn = q, k, torch.randn(1, T, heads, V)
    gates = g, torch.full([1, T, heads], beta)
    return [it.to(DEVICE, dtype) for it in drawn] + [it.to(DEVICE) for it in gates]


def assert_within(results, truths, dtype, slack=1):
    limit = slack * TOLERANCE[str(dtype).removeprefix("torch.")]
    errors = [relative_error(*it) for it in zip(results, truths, strict=True)]
    assert max(errors) <= limit, errors


def assert_forward(inputs, **options):
    options |= dict(l2norm=True, output_final_state=True)
    truths = reference(*(it.double() for it in inputs), **options)
    assert_within(ops.gated_delta_rule(*inputs, **options), truths, inputs[0].dtype)


@pytest.mark.parametrize(
    "beta, dtype",
    [(1.95, DTYPES[0]), (2.0, DTYPES[0]), (1.99, DTYPES[1]), (2.0, DTYPES[2])],
)
def test_one_token_repeated(beta, dtype):
    """An odd number of times, as an even number of reflections leaves no state."""
    once = tokens(1, None, beta, dtype, V=128 if GPU else 32)
    assert_forward([it.expand(1, LONG - 1, *it.shape[2:]) for it in once])


@pytest.mark.parametrize("dtype", DTYPES if GPU else DTYPES[:1])
@pytest.mark.parametrize("spread, beta", [(None, 1.99), (0.03, 1.0), (0.2, 0.9)])
def test_random_and_nearly_equal_keys(spread, beta, dtype):
    assert_forward(tokens(LONG, spread, beta, dtype))


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.parametrize("dtype", DTYPES if GPU else DTYPES[:1])
@pytest.mark.parametrize("spread, beta", [(0.0, 1.95), (0.05, 0.9)])
def test_gradients(spread, beta, dtype, kda):
    inputs = tokens(LONG if GPU else 150, spread, beta, dtype, K=64, kda=kda)
    inputs.append(torch.randn(1, 1, 64, 32, device=DEVICE))
    upstream = torch.randn_like(inputs[2]), torch.randn_like(inputs[5])

    def gradients(rule, inputs):
        *leaves, initial = (it.detach().requires_grad_() for it in inputs)
        results = rule(
            *leaves, l2norm=True, initial_state=initial, output_final_state=True
        )
        cast = [it.to(like.dtype) for it, like in zip(upstream, results, strict=True)]
        return torch.autograd.grad(results, [*leaves, initial], cast)

    truths = gradients(reference, [it.double() for it in inputs])
    assert_within(gradients(ops.gated_delta_rule, inputs), truths, dtype, slack=2)


def test_one_hard_head_of_one_sequence_in_a_pool():
    """The others keep their bits, and each state moves on once."""
    easy = tokens(400, None, 0.5, torch.bfloat16, heads=2)
    hard = [it.clone() for it in easy]
    hard[1][0, 130:330, 1], hard[4][0, 130:330, 1] = easy[1][0, 0, 1], 1.97
    rows = torch.tensor([0, 100, 370, 400], device=DEVICE)
    slots = torch.tensor([2, 0, -1], device=DEVICE)
    pool = torch.randn(3, 2, 128, 32, device=DEVICE)

    def run(rule, inputs, state):
        return rule(*inputs, l2norm=True, cu_seqlens=rows, slots=slots, state=state)[0]

    states = [pool.clone(), pool.clone(), pool.double()]
    before = run(ops.gated_delta_rule, easy, states[0])
    o = run(ops.gated_delta_rule, hard, states[1])
    truth = run(reference, [it.double() for it in hard], states[2])
    assert_within([o, states[1]], [truth, states[2]], torch.bfloat16)
    assert torch.equal(o[:, :, 0], before[:, :, 0])
    assert torch.equal(o[:, :100], before[:, :100])
    assert torch.equal(states[1][1:], states[0][1:])


@pytest.mark.parametrize("after", ["nothing written", "a reset"])
def test_what_follows_a_hard_chunk_does_not_hide_it(after):
    if after == "nothing written":
        inputs = tokens(1100, 0.0, 1.0, torch.bfloat16)
        inputs[4][:, 64:] = 0
        options = dict(l2norm=True, output_final_state=True)
        _, state = ops.gated_delta_rule(*inputs, **options)
        _, truth = reference(*(it.double() for it in inputs), **options)
        assert_within([state], [truth], torch.bfloat16)
    else:
        inputs = tokens(128, 0.0, 2.0, torch.bfloat16)
        inputs[3][:, 63::64] = -torch.inf
        assert_forward(inputs)


def test_one_key_in_many_reflects():
    """No other key wears its direction down."""
    inputs = tokens(LONG, None, 1.0, torch.bfloat16, K=64)
    inputs[1] = F.one_hot(torch.arange(LONG) % 64)[None, :, None].to(inputs[0])
    inputs[4][:, 5::64] = 2
    assert_forward(inputs)


@pytest.mark.parametrize("V", [32, 192])
def test_a_mixer_on_a_repeated_token(V):
    """With the norm inside its sweep, and after it."""
    torch.manual_seed(0)
    T, K, D = LONG if GPU else 200, 96, 192 + V
    qkv, z = torch.randn(1, 1, D).expand(1, T, D), torch.randn(1, T, 1, V)
    a, b = torch.full([1, T, 1], -20.0), torch.full([1, T, 1], 4.0)
    weights = torch.randn(D, 4), torch.zeros(1), torch.zeros(1), torch.ones(V)
    inputs = [it.to(DEVICE, torch.bfloat16) for it in (qkv, z, a, b, *weights)]

    def run(function, inputs, dtype):
        state = torch.zeros(1, 1, K, V, device=DEVICE, dtype=dtype)
        states = dict(conv_state=inputs[0].new_ones(1, D, 4), state=state)
        y = function(*inputs, key_heads=1, beta_activation="twice_sigmoid", **states)
        return y, state

    truths = run(mixer.reference, [it.double() for it in inputs], torch.float64)
    results = run(ops.gated_delta_mixer, inputs, torch.float32)
    assert_within(results, truths, torch.bfloat16)
