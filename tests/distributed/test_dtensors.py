"""Every operation on DTensors, against the same call on whole tensors."""

import pytest
import torch
from conftest import DEVICE, GPU
from generating import kernfit, replace_in
from ranks import RANKS, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch_calls import (
    CALLS,
    TOLERANCES,
    assert_close,
    flat,
    normal,
    offsets,
    outcome,
    positive,
    weights,
)

from kernfit import ops
from kernfit.harness.loading import load_package
from kernfit.nn import SKLinear

R = None  # replicated


def placed(dim):
    return Replicate() if dim is R else Shard(dim)


def check(
    function, tensors, given, results, gradients=None, tolerance=2e-4, mesh=(RANKS,)
):
    """`given` and `results` say where each is sharded. With `gradients`, nothing may travel,
    and that is where each of those is sharded, or "sum"."""
    grid = init_device_mesh(DEVICE, mesh)

    def places(dims):
        return tuple(map(placed, dims if isinstance(dims, tuple) else [dims]))

    wanted = outcome(function, tensors)
    inputs = [
        distribute_tensor(it, grid, places(dims)).requires_grad_(
            it.is_floating_point() or it.is_complex()
        )
        for it, dims in zip(tensors, given, strict=True)
    ]
    upstream = [
        distribute_tensor(it, grid, places(dims))
        for it, dims in zip(weights(wanted[: len(results)]), results, strict=True)
    ]
    with CommDebugMode() as traffic:
        outputs = flat(function(*inputs))
        leaves = [it for it in inputs if it.requires_grad]
        found = torch.autograd.grad(outputs, leaves, upstream)
    assert [it.placements for it in outputs] == list(map(places, results))
    if gradients:
        assert traffic.get_total_counts() == 0
        assert [it.placements[0] for it in found] == [
            Partial() if it == "sum" else placed(it) for it in gradients
        ]
    assert_close([it.full_tensor() for it in (*outputs, *found)], wanted, tolerance)


S = "sum"
# For the calls of `torch_calls`: where the inputs, the results and the gradients are sharded.
BY_HEAD = {
    "mul_sum": ([2, R], [1], [2, S]),
    "diag_ssm": ([1, 0, 0, 0], [1], [1, 0, 0, 0]),
    "complex modes with states": ([1, 0, 0, 0, 0, 1], [1, 1], [1, 0, 0, 0, 0, 1]),
    "linear_attention": ([2, 2, 2], [2], [2, 2, 2]),
    "packed normalized attention with states": (
        [2, 2, 2, 1, 2, R],
        [2, 1, 2],
        [2, 2, 2, 1, 2],
    ),
    "packed inverses": ([2, R], [2], [2]),
    "sketched_linear": ([R, R, 2, 2, R, 0], [1], [S, S, 2, 2, S, 0]),
    "gated_delta_rule": ([2] * 5, [2], [2] * 5),
    "gated_attention": ([2] * 4, [2], [2] * 4),
    "ssd": ([2, 2, 2, 2, 0, 0], [2], [2, 2, 2, 2, 0, 0]),
    "causal_conv1d": ([2, 0, 0], [2], [2, 0, 0]),
    "gated_rms_norm": ([1, 1, R], [1], [1, 1, S]),
}
# How many of a call's tensors begin with the batch.
BATCHED = {"diag_ssm": 1, "linear_attention": 3, "solve_tril": 1, "gated_delta_rule": 5}
BATCHED |= {"gated_attention": 4, "ssd": 4, "causal_conv1d": 1, "gated_rms_norm": 2}
BATCHED |= {"gated_delta_mixer": 4, "ssd_mixer": 3, "mul_sum": 2, "sketched_linear": 1}
BATCHED |= {"selective_scan": 4}


def by_head():
    for name, sharding in BY_HEAD.items():
        check(CALLS[name], CALLS[name].tensors(9), *sharding)


def by_batch():
    """Of 3, so that the ranks' parts differ."""
    assert BATCHED.keys() == TOLERANCES.keys()
    for name, count in BATCHED.items():
        tensors = CALLS[name].tensors(3)
        if len(tensors[0]) == 1:
            tensors[:count] = [
                torch.cat([it, it / 2, it / 3]) for it in tensors[:count]
            ]
        rest = len(tensors) - count
        check(
            CALLS[name],
            tensors,
            [0] * count + [R] * rest,
            [0],
            [0] * count + [S] * rest,
        )


def grouped(key_heads, heads):
    q, k = positive(2, 2, 5, key_heads, 8)
    return [q, k, normal(2, 5, heads, 4), -positive(2, 5, heads)]


def other_placements():
    torch.manual_seed(0)
    attend, conv = CALLS["gated_attention"], CALLS["causal_conv1d"]
    check(attend, grouped(2, 4), [2] * 4, [2], [2] * 4)
    check(attend, grouped(1, 4), [R, R, 2, 2], [2], [S, S, 2, 2])
    # Halves of 3 key heads and of 6 value heads do not belong together.
    check(attend, grouped(3, 6), [2] * 4, [R])
    check(attend, grouped(2, 2), [1] * 4, [R])
    check(attend, grouped(2, 2), [2, 0, 1, R], [2])
    check(conv, conv.tensors(4), [1, 1, R], [R])
    packed = CALLS["packed normalized attention with states"]
    check(packed, packed.tensors(9), [R, R, R, 0, 0, R], [R, R, R])

    def norm(size):
        return lambda *it: ops.gated_rms_norm(*it, group_size=size)

    tensors = [normal(2, 12), normal(2, 12), normal(12)]
    check(norm(3), tensors, [1, 1, 0], [1], [1, 1, 0])
    check(norm(4), tensors, [1, 1, 0], [R])
    check(norm(None), tensors, [1, 1, 0], [R])

    mesh, x = init_device_mesh(DEVICE, (RANKS,)), normal(2, 3, 4)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    assert_close([ops.mul_sum(halves, x).full_tensor()], [(x * x).sum(1)], 1e-6)

    layer = SKLinear(4, 3, 1, 2, device=DEVICE)
    sharded = distribute_tensor(x, mesh, [Shard(1)])
    got, wanted = layer(sharded).full_tensor(), layer(x)
    found = [torch.autograd.grad(it.sin().sum(), layer.S1s)[0] for it in (got, wanted)]
    assert_close([got, found[0]], [wanted, found[1]], 1e-4)
    assert "mul_sum runs on generic" in str(ops.explain("mul_sum", sharded, sharded))
    compiled = torch.compile(ops.mul_sum, backend="eager")
    assert_close([compiled(sharded, sharded).full_tensor()], [(x * x).sum(1)], 1e-6)

    with pytest.raises(ValueError, match=r"x1 has shape \[2, 3, 5\]"):
        ops.mul_sum(sharded, distribute_tensor(normal(2, 3, 5), mesh))


def states():
    torch.manual_seed(0)
    mesh, tensors = init_device_mesh(DEVICE, (RANKS,)), grouped(2, 2)
    pool, slots = normal(4, 2, 8, 4), offsets(3, 0)
    after = pool.clone()
    o, _ = ops.gated_attention(*tensors, state=after, slots=slots)
    by_batch = [distribute_tensor(it, mesh, [Shard(0)]) for it in tensors]
    for place in (Shard(1), Replicate()):
        state = distribute_tensor(pool.clone(), mesh, [place])
        version = state._version
        found, _ = ops.gated_attention(*by_batch, state=state, slots=slots)
        assert_close([found.full_tensor(), state.full_tensor()], [o, after], 1e-5)
        assert state._version > version
    for dim in (0, 2):
        state = distribute_tensor(pool, mesh, [Shard(dim)])
        with pytest.raises(ValueError, match="state is placed as .* changed in place"):
            ops.gated_attention(*by_batch, state=state, slots=slots)


def two_dimensions():
    torch.manual_seed(0)
    attend = CALLS["gated_attention"]
    check(attend, grouped(2, 4), [(0, 2)] * 4, [(0, 2)], mesh=(2, 2))
    check(attend, grouped(2, 4), [(2, 2)] * 4, [(2, R)], mesh=(2, 2))
    check(attend, grouped(3, 3), [(2, 2)] * 4, [(2, 2)], mesh=(2, 2))


@pytest.mark.parametrize("cases", [by_head, by_batch, states])
def test_on_a_mesh(cases):
    on_ranks(RANKS, cases)


@pytest.mark.skipif(GPU, reason="needs several ranks")
def test_placements_that_must_change():
    on_ranks(RANKS, other_placements)


@pytest.mark.skipif(GPU, reason="needs several ranks")
def test_on_a_mesh_of_two_dimensions():
    on_ranks(4, two_dimensions)


def own_families(folder):
    own, mesh = load_package(folder).module("ops"), init_device_mesh(DEVICE, (RANKS,))
    torch.manual_seed(0)
    x, weight = normal(3, 4), normal(4)
    for dim in (0, 1):
        sharded = distribute_tensor(x, mesh, [Shard(dim)])
        for function, place in ((own.declared, Shard(dim)), (own.silent, Replicate())):
            y = function(sharded, weight)
            assert y.placements == (place,)
            assert_close([y.full_tensor()], [x * weight], 1e-6)


def test_a_users_families(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [kernfit("new", it).status for it in ("declared", "silent")] == [0, 0]
    path = tmp_path / "templates/silent/family.py"
    for old, new, message in [
        ('["rows", "cols"]', '"rows"', "independent is text; expected a list"),
        (
            'independent="rows"',
            'independent=["row"]',
            "names 'row', which no tensor has",
        ),
        ('independent=["row"],', "", ""),
    ]:
        replace_in(path, old, new)
        outcome = kernfit("gen")
        assert message in outcome.err and outcome.status == 2 * bool(message)
    on_ranks(RANKS, own_families, tmp_path / "generated")
