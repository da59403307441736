"""Faults of addressing that kernel libraries are known for, each with its right value."""

import functools

import pytest
import torch
from conftest import DEVICE, GPU
from operation_calls import (
    BF16,
    CHUNKED,
    FAMILIES,
    NAN,
    PACKED,
    SIZES,
    among_nans,
    assert_right,
    assert_same,
    assert_within,
    call,
    fewer_on_a_gpu,
    full,
    offsets,
    packed_call,
    randn,
    run,
    tensor_names,
    token_names,
    truth,
)

from kernfit import ops
from kernfit.harness.sampling import mapped


@pytest.fixture
def vast():
    """More than 2^31 elements. On a CPU, only the pages that are touched exist."""
    yield torch.empty(2**31 + 2**28, dtype=BF16, device=DEVICE)
    torch.cuda.empty_cache()


def test_mul_sum_beyond_32_bit_offsets(vast):
    x0 = vast.as_strided((3, 2, 1, 16), (2**30, 16, 16, 1))
    for b in range(3):
        x0[b] = b + 1
    y = ops.mul_sum(x0, full((3, 2, 1, 16), 1, BF16))
    assert y.flatten(1).tolist() == [[2] * 16, [4] * 16, [6] * 16]


@pytest.mark.parametrize("dim", fewer_on_a_gpu([0, 1, 2, 3]))
@pytest.mark.parametrize("family", FAMILIES)
def test_offsets_beyond_32_bits(family, dim, vast):
    """Each stride fits 32 bits, and only its product with an index does not."""
    sizes = {"B": 3} | ({"H": 3} if family in PACKED and "H" in SIZES[family] else {})
    if family in CHUNKED:  # each head of each sequence is a slow program
        sizes = [dict(B=3, H=2), dict(B=1, H=2), dict(B=1, H=3), dict(B=1)][dim]
    dense = call(family, BF16, **sizes)
    spread = dict(dense)
    for index, name in enumerate(tensor_names(dense)):
        tensor = dense[name]
        if tensor.dtype == BF16 and dim < tensor.ndim and tensor.shape[dim] > 2:
            strides = list(tensor.stride())
            strides[dim] = -(-(2**11) // (tensor.shape[dim] - 1)) * 2**20
            spread[name] = vast.as_strided(tensor.shape, strides, index * 2**16)
            spread[name].copy_(tensor)
    assert_within(family, run(family, spread, True), truth(family, dense, True))


@pytest.mark.gpu
def test_solve_tril_beyond_the_grid_limit():
    X = ops.solve_tril(full((2050, 16, 32, 16), 0.0))
    assert torch.equal(X, torch.eye(16, device=DEVICE)[None, :, None].expand_as(X))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family, sizes",
    [
        ("mul_sum", dict(B=70_002)),
        ("diag_ssm", dict(B=2, H=70_002)),
        ("linear_attention", dict(B=70_002, T=5)),
        ("solve_tril", dict(B=35_002, T=5)),
        ("sketched_linear", dict(B=128 * 66_000 + 5, inputs=4, outputs=4)),
        ("gated_delta_rule", dict(B=35_002, T=5)),
        ("gated_attention", dict(B=35_002, T=5)),
        ("ssd", dict(B=35_002, T=5)),
        ("causal_conv1d", dict(B=70_002, T=5)),
        ("gated_rms_norm", dict(B=70_002)),
    ],
)
def test_beyond_the_grid_limit(family, sizes):
    arguments = call(family, **sizes)
    assert_right(family, arguments)


def test_an_empty_sequence_keeps_its_state():
    x, state = full((1, 32, 1, 16), 1.0), full((3, 1, 16, 16), 0.0)
    state[1] = randn(1, 16, 16)
    o, final = ops.linear_attention(
        x, x, x, 1, state, True, cu_seqlens=offsets(0, 16, 16, 32)
    )
    rising = [[16 * (t + 1)] * 16 for t in range(16)]
    assert o[0, :, 0].tolist() == 2 * rising
    assert torch.equal(final[1], state[1]) and (final[::2] == 16).all()


@pytest.mark.parametrize("family", PACKED)
@pytest.mark.parametrize(
    "edges",
    fewer_on_a_gpu([(0, 16, 16, 48), (0, 0, 48, 48), (7, 7, 7, 7), (0,)], 3),
    ids=str,
)
def test_empty_sequences(family, edges):
    assert_right(family, packed_call(family, *edges), gradients=True)


@pytest.mark.parametrize("family", PACKED)
def test_offsets_are_read_at_every_call(family):
    arguments = packed_call(family, 0, 16, 32, T=32)
    assert_right(family, arguments)
    # Through `data`, which leaves no trace in the tensor's version either.
    arguments["cu_seqlens"].data.copy_(offsets(0, 5, 32))
    found = assert_right(family, arguments)
    assert_same(found, run(family, packed_call(family, 0, 5, 32, T=32)))


@pytest.mark.gpu
@pytest.mark.parametrize("family", PACKED)
def test_offsets_are_read_at_every_replay(family):
    arguments, graph = packed_call(family, 0, 16, 32, T=32), torch.cuda.CUDAGraph()
    function = functools.partial(getattr(ops, family), **arguments)
    function()
    with torch.cuda.graph(graph):
        captured = function()
    for middle in (16, 5):
        arguments["cu_seqlens"].copy_(offsets(0, middle, 32))
        graph.replay()
        fresh = getattr(ops, family)(**packed_call(family, 0, middle, 32, T=32))
        torch.testing.assert_close(captured, fresh, rtol=0, atol=0)


@pytest.mark.parametrize("family", PACKED)
@pytest.mark.parametrize("start, stop", [(0, 32), (9, 48)])
def test_rows_that_no_sequence_covers_are_zero(family, start, stop):
    arguments = packed_call(family, start, stop)
    outside = [*range(start), *range(stop, 48)]
    expected = truth(family, arguments, gradients=True)
    tokens = token_names(arguments)
    for name in tokens:
        arguments[name][:, outside] = NAN
    found = run(family, arguments, gradients=True)
    assert_within(family, found, expected)
    for name in (next(iter(found)), *(f"d_{it}" for it in tokens)):
        assert (found[name][:, outside] == 0).all(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_every_other_element_of_a_buffer(family):
    dense = call(family)
    strided = mapped(lambda it: among_nans(it, step=2, margin=0), dense)
    gradients = not GPU or family == "sketched_linear"
    found = run(family, strided, gradients)
    assert_within(family, found, truth(family, dense, gradients))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_upstream_gradient_of_stride_zero(family):
    def expanded(result):
        return result.new_ones(()).expand(result.shape)

    def repeated_row(result):
        return torch.arange(result.shape[-1]).to(result).expand(result.shape)

    for upstream in (expanded, repeated_row):
        assert_right(family, call(family), True, upstream)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_misaligned_view_after_an_aligned_tensor(family):
    sizes = {
        "mul_sum": dict(rows=4, cols=16),
        "diag_ssm": dict(L=32, N=16),
        "linear_attention": dict(K=16, V=16),
        "solve_tril": {},
        "sketched_linear": dict(inputs=32, outputs=32, rank=16),
        **dict.fromkeys(CHUNKED, dict(K=32, V=16)),
        "selective_scan": dict(D=32, N=16),
        "causal_conv1d": dict(D=16),
        "gated_rms_norm": dict(D=16),
    }
    arguments = call(family, BF16, **sizes[family])
    assert_right(family, arguments)
    shifted = mapped(lambda it: among_nans(it, margin=0, shift=1), arguments)
    assert all(shifted[it].data_ptr() % 16 for it in tensor_names(shifted))
    assert_right(family, shifted)


def test_a_misaligned_view_leaves_a_variant_that_assumes_alignment():
    buffer, x1 = randn(2 * 4096 + 1, dtype=BF16), randn(1, 2, 1, dtype=BF16)
    for x0, aligned in ((buffer[:-1], True), (buffer[1:], False)):
        arguments = dict(x0=x0.view(1, 2, 4096), x1=x1)
        assert ops.explain("mul_sum", **arguments).specialized == aligned
        assert_right("mul_sum", arguments)
