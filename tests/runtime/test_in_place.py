"""A call with a state, as PyTorch sees it."""

import pytest
import torch
from conftest import DEVICE
from operation_calls import forget, full, offsets

from kernfit import ops
from kernfit.kernels._shared.dispatch import slabs
from kernfit.kernels.diag_ssm.op import OPERATION


def attend(x, pool, slots=None, **options):
    """Adds 1 to a state if x is 1."""
    return ops.linear_attention(x, x, x, 1.0, state=pool, slots=slots, **options)[0]


def recur(x, pool, slots=None, **options):
    """The same."""
    one = x.new_ones(1, 1)
    pool = pool if pool is None else pool[..., 0]
    return ops.diag_ssm(x[..., 0], one, one, one, state=pool, slots=slots, **options)


both = pytest.mark.parametrize("step", [attend, recur])


def given(rows=3):
    return full((2, 1, 1, 1), 1.0), full((rows, 1, 1, 1), 7.0), offsets(2, -1)


def listed(tensor):
    return tensor.flatten().tolist()


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@both
@pytest.mark.parametrize("wrap", [lambda it: it, compiled], ids=["eager", "compiled"])
def test_a_backward_pass_notices_that_the_state_changed(step, wrap):
    x, pool, slots = given()
    loss = (full((), 1.0).requires_grad_() * pool).sum()
    wrap(step)(x, pool, slots)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both
def test_under_inference_mode_and_autocast(step):
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        x, pool, slots = given()
        assert listed(step(x, pool, slots)) == [8, 0]
        assert listed(compiled(step)(x, pool, slots)) == [9, 0]
    assert listed(pool) == [7, 7, 9]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
)
def test_compiled_steps_on_views_of_a_larger_pool(backend):
    def model(x, cache, slots):
        first = attend(x, cache[:, 1].mT, slots)
        second = recur(x, cache[:, 1], slots)
        attend(x, (cache[:2, 0], cache[:2, 2]), normalize=True)
        return first.flatten() + second.flatten(), cache.sum()

    x, _, slots = given()
    cache, fast = full((3, 3, 1, 1, 1), 7.0), compiled(model, backend)
    assert [listed(it) for it in fast(x, cache, slots)] == [[17, 0], [69]]
    assert [listed(it) for it in fast(x, cache, slots)] == [[21, 0], [75]]
    assert listed(cache) == [9, 7, 9, 9, 7, 9, 7, 11, 7]


def test_one_graph_serves_any_batch_and_pool():
    fast = compiled(attend, dynamic=True)
    fast(*given())
    pool = full((5, 1, 1, 1), 7.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        o = fast(full((4, 1, 1, 1), 1.0), pool, offsets(4, 0, 9, 1))
    assert (listed(o), listed(pool)) == ([8, 8, 0, 8], [8, 8, 7, 7, 8])


def test_opcheck():
    x, pool, slots = given()
    one = x.new_ones(1, 1)
    args = x[..., 0], one, one, one, None, None, pool[..., 0], slots, True, "split"
    report = torch.library.opcheck(OPERATION.in_place.op, args)
    assert set(report.values()) == {"SUCCESS"}


@both
@pytest.mark.parametrize("wanted", [0, 1])
def test_a_gradient_is_refused(step, wanted):
    tensors = given()
    tensors[wanted].requires_grad_()
    words = "state is changed in place, so this call has no gradients"
    with pytest.raises(ValueError, match=words):
        step(*tensors)
    with pytest.raises(Exception, match=words):
        compiled(step)(*tensors)
    assert listed(tensors[1]) == [7, 7, 7]
    with torch.no_grad():
        assert listed(step(*tensors)) == [8, 0]


@both
def test_bad_calls_change_nothing(step):
    x, pool, slots = given()
    initial = pool[:2] if step is attend else pool[:2, 0]
    for args, options, words in [
        ((pool[:1].expand(3, 1, 1, 1), slots), {}, "state has .* do not overlap"),
        ((pool[:2],), dict(initial_state=initial), "state and initial_state are both"),
        ((None, slots), {}, "slots is given; expected state too"),
        ((pool,), {}, r"state has shape \[3, "),
        ((pool, slots[:1]), {}, r"slots has shape \[1\]"),
        ((pool, slots.float()), {}, "slots has dtype float32; expected int32 or int64"),
        ((pool, [2, -1]), {}, "slots is list; expected a tensor"),
        ((pool.double(), slots), {}, "state has dtype float64"),
        ((pool.cfloat(), slots), {}, "state has dtype complex64"),
        ((pool.cfloat().conj().imag, slots), {}, "state is a lazily conjugated or neg"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            step(x, *args, **options)
    assert listed(pool) == [7, 7, 7]


def test_a_normalized_call_needs_its_pair():
    x, pool, slots = given()
    for state, words in [(pool, "expected a pair"), ((pool, pool[0]), "z has shape")]:
        with pytest.raises((TypeError, ValueError), match=words):
            attend(x, state, slots, normalize=True)


@both
def test_duplicate_slots_raise_when_checked(step, monkeypatch):
    monkeypatch.setenv("KERNFIT_CHECK", "1")
    x, pool, _ = given()
    assert listed(step(x, pool, offsets(-1, -1))) == [0, 0]
    with pytest.raises(ValueError, match=r"slots\[1\] is 2, as slots\[0\] is"):
        step(x, pool, offsets(2, 2))


def test_explain_changes_nothing():
    x, pool = full((2, 1, 2, 128), 1.0).bfloat16(), full((3, 2, 128, 128), 7.0)
    why = ops.explain("linear_attention", x, x, x, state=pool, slots=offsets(0, 1))
    assert why.variant == "bf16_t1_k128_v128_in_place_pooled_index64"
    assert pool.unique().tolist() == [7] and pool._version == 0


@pytest.mark.parametrize("pooled", [False, True])
def test_slabs_keep_each_sequence_with_its_state(pooled, monkeypatch):
    monkeypatch.setattr(slabs, "ALLOWANCE", 0)
    monkeypatch.setattr(slabs, "_footprint", lambda *_: 0)
    forget(monkeypatch, OPERATION.forward)
    pool = torch.arange(5.0, device=DEVICE)[:, None, None].repeat(1, 1, 32)
    slots = offsets(4, 3, 2, 1, 0) if pooled else None
    u, one = full((5, 1, 8200), 0.0), full((1, 32), 1.0)
    u[:, 0, 0] = 10 * pool[:, 0, 0]
    ops.diag_ssm(u, one, one, one, state=pool, slots=slots)
    (decision,) = OPERATION.forward.cache.values()
    assert decision.run.plan.slabs > 1
    expected = [40, 31, 22, 13, 4] if pooled else [0, 11, 22, 33, 44]
    assert listed(pool[..., 31]) == pytest.approx(expected)


@pytest.mark.gpu
@both
def test_a_cuda_graph_reads_its_slots_at_each_replay(step):
    x, pool, slots = given()
    step(x, pool, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(x, pool, slots)
    assert listed(pool) == [7, 7, 8]
    graph.replay()
    assert (listed(out), listed(pool)) == ([9, 0], [7, 7, 9])
    slots.copy_(offsets(3, 0))
    graph.replay()
    assert (listed(out), listed(pool)) == ([0, 8], [8, 7, 9])


@pytest.mark.gpu
@both
def test_compiled_into_a_cuda_graph(step):
    x, pool, slots = given()
    torch.compiler.reset()
    torch._dynamo.mark_static_address(pool)
    fast = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        found = [listed(fast(x, pool, slots)) for _ in range(4)]
    assert found == [[8, 0], [9, 0], [10, 0], [11, 0]] and listed(pool) == [7, 7, 11]
