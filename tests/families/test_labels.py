"""A new sequence starts wherever `seq_idx` changes, in the convolution, the scan and their mixer."""

import math
from itertools import pairwise

import pytest
import torch
from operation_calls import NAN, assert_right, call, full, offsets, run

from kernfit import ops
from kernfit.compat.causal_conv1d import causal_conv1d_fn
from kernfit.kernels.ssd import labels as numbering


def row(*labels):
    return offsets(*labels)[None]


def listed(tensor):
    return tensor.flatten().tolist()


def near(values):
    return pytest.approx(values, rel=1e-4, nan_ok=True)


def test_a_convolutions_state_starts_the_first_sequence():
    x, weight = full((1, 1, 4), 1.0), full((1, 3), 1.0)
    state = full((1, 1, 2), 10.0).requires_grad_()
    y = causal_conv1d_fn(x, weight, None, row(0, 0, 1, 1), state)
    assert listed(y) == [21, 12, 1, 2]
    y.sum().backward()
    assert listed(state.grad) == [1, 2]


@pytest.mark.parametrize(
    "labels, expected, after",
    [
        ((0, 1, 0, 0), [21, 1, 1, 2], [0, 0, 0, 1, 1]),
        ((7, 7, 7, 7), [21, 12, 3, 3], [10, 1, 1, 1, 1]),
        ((-1, 0, 0, -1), [0, 1, 2, 0], [0, 0, 0, 0, 0]),
    ],
)
def test_a_convolutions_state_ends_the_last_sequence(labels, expected, after):
    x, weight, state = full((1, 4, 1), 1.0), full((1, 3), 1.0), full((1, 1, 5), 10.0)
    y, final = ops.causal_conv1d(
        x, weight, state=state, seq_idx=row(*labels), output_final_state=True
    )
    assert (listed(y), listed(state), listed(final)) == (expected, after, after)


@pytest.mark.parametrize(
    "labels, packing",
    [
        ([(5, 5, 1, 5, -1, 5, 5, 5, 5, 2, 5), (0,) * 8 + (1, 0, 0)], {}),
        ([(0, 0, 0), (-1, 3, 3)], {}),
        ([(0, 1, 1, 1, 0)], {"cu_seqlens": (0, 2, 5)}),
    ],
    ids=["long", "shorter than the state", "packed too"],
)
def test_the_gradients_through_a_convolutions_states(labels, packing):
    given = call("causal_conv1d", B=len(labels), T=len(labels[0]), D=3)
    given["initial_state"] = call("causal_conv1d", D=3)["initial_state"]
    given["seq_idx"] = torch.cat([row(*it) for it in labels])
    given |= {name: offsets(*it) for name, it in packing.items()}
    assert_right("causal_conv1d", given, gradients=True)


@pytest.mark.parametrize("label", [1, -1], ids=["a sequence", "padding"])
def test_no_nan_crosses_labels_in_the_convolution(label):
    given = call("causal_conv1d", B=1, T=11, D=3)
    given["seq_idx"] = row(*[0] * 7, label, label, 0, 0)
    clean = run("causal_conv1d", given, True, torch.ones_like)
    given["x"][:, 7:9] = NAN

    def upstream(result):
        ones = torch.ones_like(result)
        if result.shape == given["x"].shape:
            ones[:, 7:9] = NAN
        return ones

    found, others = run("causal_conv1d", given, True, upstream), [*range(7), 9, 10]
    for name, it in clean.items():
        if it.shape == given["x"].shape:
            assert found[name][:, others].equal(it[:, others]), name
        elif label < 0 or name not in ("d_weight", "d_bias"):
            assert found[name].equal(it), name


@pytest.mark.parametrize("labels", [(0, 1, 0), (*[0] * 16, 1, 0, 0, -1, 0)], ids=len)
def test_a_label_that_comes_back_is_a_new_sequence_to_the_mixer(labels):
    given = call("ssd_mixer", B=1, T=len(labels), K=4, V=4)
    y = ops.ssd_mixer(**given, seq_idx=row(*labels))
    last = {name: given[name][:, -1:] for name in ("xBC", "z", "dt")}
    torch.testing.assert_close(
        y[:, -1:], ops.ssd_mixer(**given | last), rtol=2e-4, atol=2e-4
    )


def halving(labels, **options):
    """The state is one number, which halves and gains 1."""
    one, A = full((1, len(labels), 1, 1), 1.0), full((1,), -math.log(2))
    return ops.ssd(one, one[..., 0], A, one, one, seq_idx=row(*labels), **options)[0]


@pytest.mark.parametrize(
    "labels, expected, after",
    [
        ((0, 0, 1, 2), [5, 3.5, 9, 13], [3.5, 9, 13]),
        ((1, 1, 2, 3), [5, 3.5, 9, 13], [3.5, 9, 13]),
        ((0, 0, 1, 0), [5, 3.5, 9, 13], [3.5, 9, 13]),
        ((1, 1, 0, 0), [5, 3.5, 9, 5.5], [3.5, 5.5, 24]),
        ((0, 0, 2, 2), [5, 3.5, 13, 7.5], [3.5, 16, 7.5]),
        ((-1, 4, 0, -1), [0, 5, 9, 0], [5, 9, 24]),
        ((0, 1, 0, 1), [5, 9, 13, NAN], [5, 9, 13]),
    ],
    ids=["from 0", "from 1", "back", "fewer", "one empty", "padded", "one too many"],
)
def test_each_sequence_of_the_scan_has_its_state(labels, expected, after):
    state = offsets(8, 16, 24).float().view(3, 1, 1, 1)
    assert listed(halving(labels, state=state, sequences=3)) == near(expected)
    assert listed(state) == near(after)


@pytest.mark.parametrize("labels", [(1, 1, 2, 2), (1, 1, 0, 0), (0, 0, 1, 0)])
def test_without_states_any_labels_part_the_scan(labels):
    last = 1.5 if labels[2] == labels[3] else 1
    assert listed(halving(labels, sequences=2)) == near([1, 1.5, 1, last])


@pytest.mark.parametrize(
    "labels",
    [(0, 0, 2, 2, 2, -1), (1, 3, 3, 3, 1, 1), (-1, 0, 1, 1, 0, 0), (0, 1) * 5],
)
@pytest.mark.parametrize("cuts", [(0, 3), (2, 2), (1, 4), (1, 2)])
def test_ranks_number_their_segments_as_the_whole_row(labels, cuts, monkeypatch):
    labels, edges = offsets(*labels), [0, *cuts, len(labels)]
    sent = [offsets(*[0] * 6)] * 3

    def all_gather(parts, own, rank):
        sent[rank] = own
        parts[:] = sent

    monkeypatch.setattr(numbering.dist, "all_gather", all_gather)
    monkeypatch.setattr(numbering.dist, "get_rank", lambda rank: rank)
    monkeypatch.setattr(numbering.dist, "get_world_size", lambda _: 3)
    whole, surplus = numbering.parted(labels, 3, None)
    for _ in range(2):  # the second time, each has sent its own
        found = [
            numbering.parted(labels[start:end], 3, rank)
            for rank, (start, end) in enumerate(pairwise(edges))
        ]
    for (own, beyond), (start, end) in zip(found, pairwise(edges), strict=True):
        assert own.equal((whole - start).clamp(0, end - start))
        assert beyond.equal(surplus[start:end])


@pytest.mark.gpu
def test_labels_are_read_without_a_wait():
    labels = offsets(1, 1, 0, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        edges, _ = numbering.parted(labels, 2, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert listed(edges) == [0, 2, 4]
