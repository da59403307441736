"""A sequence in segments on several ranks, against the whole sequence in float64."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch_calls import (
    TRUTH,
    assert_close,
    flat,
    leaves,
    modes,
    normal,
    offsets,
    outcome,
    positive,
    weights,
    wide,
)

from kernfit import ops

T = 14


def heads(*sizes):
    return [positive(1, T, 1, 8), positive(1, T, 1, 8), normal(1, T, 2, 4), *sizes]


def cases(n):
    """Each is an operation, its tensors along time and its others, and its keywords.

    The last of the others is the initial state of the `n` sequences.
    """
    gate, state = -positive(1, T, 2) / 8, normal(n, 2, 8, 4)
    delta = dict(l2norm=True)
    yield "gated_delta_rule", heads(gate, positive(1, T, 2)), [state], delta
    channels = -positive(1, T, 2, 8) / 8
    yield "gated_delta_rule", heads(channels, positive(1, T, 2)), [state], delta
    yield "gated_attention", heads(channels), [state], {}
    yield "ssd", heads(positive(1, T, 2)), [-positive(2) / 8, normal(2), state], {}
    timed = [normal(1, T, 6), positive(1, T, 6), normal(1, T, 4), normal(1, T, 4)]
    yield "selective_scan", timed, [-positive(6, 4) / 8, normal(n, 6, 4)], {}
    yield "causal_conv1d", [normal(1, T, 6)], [normal(6, 4), normal(n, 6, 5)], {}
    q, k, v = heads()
    pair = [normal(n, 1, 8, 4), positive(n, 1, 1, 8)]
    yield "linear_attention", [q, k, v[:, :, :1]], pair, dict(normalize=True)
    if n == 1:
        start = normal(1, 2, 4, dtype=torch.complex64)
        yield "diag_ssm", [normal(1, T, 2)], [*modes(torch.complex64), start], {}


def called(source, name, started, *tensors, **keywords):
    *tensors, initial = tensors
    if name == "linear_attention":
        initial = tensors.pop(), initial
    keywords |= dict(
        initial_state=initial if started else None, output_final_state=True
    )
    if name == "ssd":
        C, B, x, dt, A, D = tensors
        tensors = x, dt, A, B, C, D
    if name == "selective_scan":
        x, dt, B, C, A = tensors
        tensors = x, dt, A, B, C
    if name == "diag_ssm":
        y, final = source.diag_ssm(tensors[0].mT, *tensors[1:], **keywords)
        return y.mT, final
    return getattr(source, name)(*tensors, **keywords)


def in_segments(edges, packed, started):
    torch.manual_seed(0)
    rank, count = dist.get_rank(), dist.get_world_size()
    start, end = edges[rank : rank + 2]
    whole = {"cu_seqlens": offsets(0, 2, 11, T)} if packed else {}
    own = {name: (it - start).clamp(0, end - start) for name, it in whole.items()}
    for name, timed, others, keywords in cases(3 if packed else 1):
        on_host = {key: it.cpu() for key, it in whole.items()}
        truth = functools.partial(called, TRUTH, name, started, **keywords, **on_host)
        wanted = outcome(truth, map(wide, timed + others))
        tensors = leaves([it[:, start:end] for it in timed] + others)
        group = dict(process_group=dist.group.WORLD)
        y, *finals = flat(
            called(ops, name, started, *tensors, **keywords, **own, **group)
        )
        d_y, *d_finals = weights(wanted[: 1 + len(finals)])
        last = rank == count - 1
        upstream = [d_y[:, start:end], *(it * last for it in d_finals)]
        upstream = [
            it.to(like) for it, like in zip(upstream, [y, *finals], strict=True)
        ]
        found = torch.autograd.grad(
            [y, *finals], tensors, upstream, materialize_grads=True
        )

        def summed(tensor, in_time):
            if in_time:
                tensor = tensor.detach().movedim(1, -1)
                tensor = torch.nn.functional.pad(tensor, (start, T - end)).movedim(
                    -1, 1
                )
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor)
            return tensor

        results = [summed(y, True), *(summed(it * last, False) for it in finals)]
        results += [summed(it, at < len(timed)) for at, it in enumerate(found)]
        assert_close(results, wanted, 2e-4)


@pytest.mark.parametrize(
    "edges, packed, started",
    [
        ([0, 9, T], False, False),
        ([0, 0, 1, T], False, True),
        ([0, 6, 9, T], True, True),
    ],
)
def test_segments_are_the_whole_sequence(edges, packed, started):
    """One may be empty, or shorter than the convolution's window."""
    on_ranks(len(edges) - 1, in_segments, edges, packed, started)


def counting_bytes():
    sent, gather = [], dist.all_gather

    def noting(everyones, tensor, group):
        sent.append(tensor.nbytes)
        gather(everyones, tensor, group)

    dist.all_gather = noting
    q, k, v, g, beta = leaves(heads(-positive(1, T, 2), positive(1, T, 2)))
    o, _ = ops.gated_delta_rule(q, k, v, g, beta, process_group=dist.group.WORLD)
    o.sum().backward()
    state, transition = 2 * 8 * 4 * 4, 2 * 8 * 8 * 4
    assert sent == [state, transition, state]

    with pytest.raises(ValueError, match="state and process_group are both given"):
        ops.gated_attention(q, k, v, g, state=o, process_group=dist.group.WORLD)
    with pytest.raises(
        TypeError, match="process_group is int; expected a ProcessGroup"
    ):
        ops.gated_attention(q, k, v, g, process_group=2)


def test_only_states_and_transitions_travel():
    on_ranks(2, counting_bytes)
