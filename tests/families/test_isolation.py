"""Under `seq_idx`, what is not finite stays in its own sequence, forward and backward."""

import pytest
import torch
from conftest import DEVICE

from kernfit import ops
from kernfit.harness.sampling import relative_error

TOKENS = ("x", "dt", "B", "C", "upstream")


def inputs(lengths, dtype):
    torch.manual_seed(0)
    T = sum(lengths)
    shapes = dict(x=(2, 8), dt=(2,), B=(1, 16), C=(1, 16), upstream=(2, 8))
    tokens = {
        name: torch.randn(1, T, *shape).to(DEVICE, dtype)
        for name, shape in shapes.items()
    }
    labels = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return tokens, labels[None].to(DEVICE)


def scan(x, dt, B, C, **keywords):
    A, D = torch.tensor([[-0.01, -1.0], [0.5, 2.0]], device=DEVICE)
    return ops.ssd(x, dt, A, B, C, D, dt_softplus=True, **keywords)


def trained(tokens, labels):
    """The result, then each gradient."""
    *leaves, upstream = (tokens[it].clone().requires_grad_() for it in TOKENS)
    y, _ = scan(*leaves, seq_idx=labels)
    return [y.detach(), *torch.autograd.grad(y, leaves, upstream)]


def spoil(tokens, name, t, value):
    spoiled = tokens[name].clone()
    spoiled[0, t].view(-1)[0] = value
    return tokens | {name: spoiled}


@pytest.mark.parametrize("name", TOKENS)
@pytest.mark.parametrize(
    "lengths, t, dtype, value",
    [
        ((10, 10), 3, torch.float32, torch.nan),
        ((10, 10), 14, torch.float16, torch.inf),
        ((70, 9, 60), 73, torch.bfloat16, torch.nan),
        ((5, 125, 8), 66, torch.bfloat16, torch.inf),
    ],
)
def test_other_sequences_are_untouched(name, lengths, t, dtype, value):
    tokens, labels = inputs(lengths, dtype)
    others = labels != labels[0, t]
    clean, spoiled = (
        trained(it, labels) for it in (tokens, spoil(tokens, name, t, value))
    )
    for result, expected in zip(spoiled, clean, strict=True):
        # The sequences of a chunk share its running sums of Δ, and so how those round.
        assert relative_error(result[others], expected[others]) < 1e-3
    assert not all(it[~others].isfinite().all() for it in spoiled)


@pytest.mark.parametrize("lengths", [(2, 2), (10, 70), (600, 450)])
def test_a_nan_fills_the_rest_of_its_sequence_and_no_state(lengths):
    """In decoding, in one sweep, and in several side by side."""
    tokens, labels = inputs(lengths, torch.bfloat16)
    del tokens["upstream"]
    first, states = lengths[0], torch.ones(2, 1, 2, 16, 8, device=DEVICE)
    clean, _ = scan(**tokens, seq_idx=labels, state=states[0])
    y, _ = scan(**spoil(tokens, "x", 1, torch.nan), seq_idx=labels, state=states[1])
    assert y[0, 1:first, 0, 0].isnan().all()
    torch.testing.assert_close(y[:, first:], clean[:, first:])
    torch.testing.assert_close(states[1], states[0])
