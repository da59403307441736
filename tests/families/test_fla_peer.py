"""`compat.fla` beside the installed fla-core.

FLA tunes each kernel at its first call, so each function has a test of its own and one
small shape. Each side may be a thousandth from the truth.
"""

import importlib
import inspect

import pytest
import torch
from torch_calls import assert_close, flat, normal, offsets, outcome, positive

from kernfit.compat import fla

pytestmark = pytest.mark.gpu
APART = 2e-3


def both(module, name):
    pytest.importorskip("fla")
    ours = getattr(fla, name)
    theirs = getattr(importlib.import_module(f"fla.ops.{module}"), name)
    assert defaults(ours) == defaults(theirs)
    torch.manual_seed(0)
    return ours, theirs


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(it.name, it.default) for it in parameters]


def compare(found, expected):
    assert [it.dtype for it in found] == [it.dtype for it in expected]
    assert_close(found, expected, APART)


def features():
    q, k, v = positive(1, 100, 2, 64), positive(1, 100, 2, 64), normal(1, 100, 2, 64)
    return q.half(), k.half(), v.half()


@pytest.mark.parametrize("name", ["chunk_linear_attn", "fused_chunk_linear_attn"])
def test_normalized_with_states(name):
    ours, theirs = both("linear_attn", name)
    args = *features(), None, (normal(1, 2, 64, 64), positive(1, 1, 2, 64)), True
    compare(flat(ours(*args)), flat(theirs(*args)))


def test_recurrent_in_reverse_with_gradients():
    def run(function):
        return outcome(
            lambda q, k, v, s: function(q, k, v, None, s, True, True, False, edges),
            tensors,
        )

    ours, theirs = both("linear_attn", "fused_recurrent_linear_attn")
    tensors, edges = [*features(), normal(2, 2, 64, 64)], offsets(0, 37, 100).long()
    compare(run(ours), run(theirs))


def test_solve_tril():
    ours, theirs = both("utils.solve_tril", "solve_tril")
    A = (normal(1, 2, 3, 16, 16) / 8).tril(-1).flatten(2, 3).transpose(1, 2)
    A = A.contiguous()  # [1, 48, 2, 16]
    assert_close([ours(A)], [theirs(A)], 1e-5)
