"""What holds of accuracy where the promised relative error does not."""

import pytest
import torch
from conftest import DEVICE

from kernfit import ops
from kernfit.family.loading import BUILT_IN, load_families
from kernfit.harness.sampling import reference_of

SOURCES = load_families(BUILT_IN)
DTYPES = ["float32", "float16", "bfloat16"]


def drawn(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(it, generator=generator) for it in shapes]
    return [it.to(DEVICE, getattr(torch, dtype)) for it in tensors]


def assert_bound_by_its_terms(family, dtype, *tensors):
    """The result cancels, and its error is small beside the operation on absolute values."""
    source = SOURCES[family]
    wide, reference = [it.double() for it in tensors], reference_of(
        source.folder
    ).reference
    result, truth, terms = (
        it[0] if isinstance(it, tuple) else it
        for it in (
            getattr(ops, family)(*tensors),
            reference(*wide),
            reference(*(it.abs() for it in wide)),
        )
    )
    allowed = source.spec.tolerance[dtype]
    assert truth.norm() < allowed * terms.norm()
    assert (result - truth).norm() <= allowed * terms.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sketched_layer_whose_two_sketches_cancel(dtype):
    x, S1s, U1s = drawn(dtype, (3, 20), (1, 20, 2), (1, 2, 5))
    assert_bound_by_its_terms("sketched_linear", dtype, x, S1s, -U1s / 3, U1s, S1s * 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_on_orthogonal_queries_and_keys(dtype):
    pair, scales, v = drawn(dtype, 2, (2, 1, 9, 1, 1), (1, 9, 1, 4))
    q, k = scales[0] * pair, scales[1] * torch.stack([pair[1], -pair[0]])
    assert_bound_by_its_terms("linear_attention", dtype, q, k, v)


def test_two_split_products_of_one_term_each():
    """Nothing cancels, but nor do errors average out. These numbers split badly."""
    worst = torch.full((1, 1, 1), 1 + 2**-8 - 2**-17 + 2**-23, device=DEVICE)
    x = torch.linspace(1, 1.02, 1000, device=DEVICE)[:, None]
    truth = x.double() * worst[0].double() ** 2
    errors = [
        (ops.sketched_linear(x, *[worst] * 4, precision=it) / truth - 1).abs().max()
        for it in ("split", "ieee")
    ]
    assert errors[0] <= 2**-14 and errors[1] <= 1e-6
