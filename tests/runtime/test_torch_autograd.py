"""Eager gradients through the public functions, and PyTorch's modes around them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from conftest import DEVICE, ROOT
from operation_calls import GATED, forget
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_calls import (
    CALLS,
    FAMILIES,
    LENGTHS,
    TOLERANCES,
    TRUTH,
    Call,
    assert_close,
    assert_same,
    flat,
    leaves,
    modes,
    normal,
    operation,
    outcome,
    tokens,
    weights,
    wide,
)

from kernfit import ops

SSM = CALLS["complex modes with states"]
ATTENTION = CALLS["packed normalized attention with states"]


def changed(call, make):
    return Call(call.family, call.apply, make)


def only(call, index):
    return Call(call.family, lambda *it: flat(call.apply(*it))[index], call.make)


FORMS = {
    "shared u": changed(CALLS["diag_ssm"], lambda n: [normal(n), *modes()]),
    "u and state without a batch": changed(
        SSM, lambda n: [it[0] if it.ndim == 3 else it for it in SSM.make(n)]
    ),
    "complex A with real B, C and state": changed(
        SSM,
        lambda n: [*SSM.make(n)[:2], *modes()[1:], normal(2), normal(1, 2, 4)],
    ),
    "lazily conjugated coefficients": changed(
        SSM, lambda n: [it.conj() for it in SSM.make(n)]
    ),
    "broadcasting both ways": changed(
        CALLS["mul_sum"], lambda n: [normal(n, 3, 1), normal(3, 5)]
    ),
    "a weight for each odd row": changed(
        CALLS["mul_sum"], lambda n: [normal(2, 5, 9, 133), normal(2, 5, 9, 1)]
    ),
    "two whole operands, one transposed": changed(
        CALLS["mul_sum"], lambda n: [normal(2, 3, 9, 21), normal(2, 3, 21, 9).mT]
    ),
    "an expanded operand": changed(
        CALLS["mul_sum"], lambda n: [normal(1, 3, 5).expand(n, 3, 5), normal(n, 3, 1)]
    ),
    "an operand broadcast along the sum": Call(
        "mul_sum",
        lambda ops, x0, x1: ops.mul_sum(x0, x1, -2),
        lambda n: [normal(n, 3, 5), normal(n, 1, 5)],
    ),
    "one tensor as q and k": Call(
        "linear_attention",
        lambda ops, q, v: ops.linear_attention(q, q, v),
        lambda n: tokens(n)[1:],
    ),
    "a scale of 0": Call(
        "linear_attention",
        lambda ops, q, k, v, s, z, edges: ops.linear_attention(
            q, k, v, 0, (s, z), True, True, edges
        ),
        ATTENTION.make,
    ),
    "the final state of a recurrence alone": only(SSM, 1),
    "the final state of attention alone": only(ATTENTION, 1),
    "the final normalizer alone": only(ATTENTION, 2),
}


@pytest.mark.parametrize("name", [*CALLS, *FORMS])
def test_gradients_match_float64(name):
    (CALLS | FORMS)[name].check()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("form", ["stride 0", "transposed"])
def test_strided_upstream(name, form):
    def gradients(namespace, tensors):
        (y,) = flat(call.apply(namespace, *tensors))
        upstream = weights([y])[0].mT.contiguous().mT
        if form == "stride 0":
            upstream = y.new_ones(()).expand(y.shape)
        return torch.autograd.grad(y, tensors, upstream)

    call = CALLS[name]
    expected = gradients(TRUTH, leaves(map(wide, call.tensors())))
    allowed = TOLERANCES[name] * (2 if name in GATED else 1)
    assert_close(gradients(ops, leaves(call.tensors())), expected, allowed)


@pytest.mark.parametrize("name", [it for it in FAMILIES if it != "solve_tril"])
def test_a_result_may_be_changed_in_place(name):
    call = CALLS[name]
    Call(name, lambda *it: flat(call.apply(*it))[0].mul_(2), call.make).check()


@pytest.mark.parametrize("call", [CALLS["solve_tril"], ATTENTION], ids=["X", "o"])
def test_changing_a_result_that_the_gradient_needs_raises(call):
    result = flat(call(*leaves(call.tensors())))[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    "name, index",
    [("mul_sum", 1), ("diag_ssm", 0), ("linear_attention", 2), ("sketched_linear", 0)],
)
def test_only_the_gradients_asked_for_are_computed(name, index, monkeypatch):
    call, dispatcher = CALLS[name], operation(name).backward.dispatcher

    def plan(function, tensors):
        forget(monkeypatch, dispatcher)
        found = outcome(function, tensors)
        (decision,) = dispatcher.cache.values()
        return decision.run.plan, found

    tensors = call.tensors()
    whole, expected = plan(call, tensors)
    part, found = plan(
        lambda it: call(*tensors[:index], it, *tensors[index + 1 :]), [tensors[index]]
    )
    assert sum(it is not None for it in part.results) == 1
    assert len(part.launches) < len(whole.launches)
    assert_close(found, [expected[0], expected[1 + index]], TOLERANCES[name])


@pytest.mark.parametrize("name", CALLS)
def test_what_is_saved_is_no_more_than_inputs_and_results(name):
    """Apart from a divisor a token, and a sketch's hidden row: never a state a token."""
    call, saved = CALLS[name], []
    tensors = leaves(call.tensors())
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda it: it):
        results = flat(call(*tensors))
    size = sum(it.nbytes for it in (*tensors, *results))
    rows = tensors[0].numel() // tensors[0].shape[-1]
    hidden = 2 * 2 * 3 if call.family == "sketched_linear" else 1
    assert 0 < sum(it.nbytes for it in saved) <= size + 4 * rows * hidden


@pytest.mark.parametrize("name", FAMILIES)
def test_a_second_derivative_raises(name):
    tensors = leaves(CALLS[name].tensors())
    (y,) = flat(CALLS[name](*tensors))
    first, *_ = torch.autograd.grad(y.sum(), tensors, create_graph=True)
    with pytest.raises(RuntimeError, match=f"{name} has no second derivative"):
        (first.square().sum() + tensors[0].sum()).backward()


def test_a_tangent_is_refused_and_not_dropped():
    x0, x1 = CALLS["mul_sum"].tensors()
    with forward_ad.dual_level():
        assert_close([ops.mul_sum(x0, x1)], [(x0 * x1).sum(1)], 1e-5)
        with pytest.raises(NotImplementedError, match="mul_sum has no forward-mode"):
            ops.mul_sum(forward_ad.make_dual(x0, x0.clone()), x1)


@pytest.mark.parametrize("name", FAMILIES)
def test_autocast_lowers_matrix_products_and_convolutions_alone(name):
    call = CALLS[name]
    lowered = name not in ("mul_sum", "diag_ssm", "solve_tril", "gated_rms_norm")
    mixed = torch.autocast(DEVICE, torch.bfloat16)(lambda *it: call(*it))
    allowed = 2e-2 if name in GATED else 1e-2  # of the gradients
    tensors = [it.bfloat16().float() for it in call.tensors()]  # the cast loses nothing
    y, *gradients = call.check(mixed, tensors, allowed if lowered else None)
    assert y.dtype == (torch.bfloat16 if lowered else torch.float32)
    assert {it.dtype for it in gradients} == {torch.float32}


@pytest.mark.parametrize("name", FAMILIES)
def test_inference_mode(name):
    call = CALLS[name]
    expected, parameters = flat(call(*call.tensors())), leaves(call.tensors())
    with torch.inference_mode():
        for tensors in (call.tensors(), parameters):
            found = flat(call(*tensors))
            assert_same(found, expected)
            assert found[0].is_inference()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    call = CALLS[name]
    tensors = leaves(call.tensors())
    y = checkpoint(lambda *it: flat(call(*it))[0], *tensors, use_reentrant=reentrant)
    y.backward(*weights([y]))
    found = [y.detach(), *(it.grad for it in tensors)]
    assert_close(found, call.truth(call.tensors()), TOLERANCES[name])


def test_threads_race_to_fill_the_same_caches(monkeypatch):
    for name in FAMILIES:
        forget(monkeypatch, operation(name).forward)
        forget(monkeypatch, operation(name).backward.dispatcher)
    lengths, barrier = [LENGTHS[0], *LENGTHS[:2]], Barrier(3)
    work = [[(CALLS[it], CALLS[it].tensors(n)) for it in FAMILIES] for n in lengths]

    def run(calls):
        barrier.wait(60)
        return [outcome(call, tensors) for call, tensors in calls]

    with ThreadPoolExecutor(len(work)) as pool:
        for calls, outcomes in zip(work, list(pool.map(run, work)), strict=True):
            for (call, tensors), found in zip(calls, outcomes, strict=True):
                assert_close(found, call.truth(tensors), TOLERANCES[call.family])


@pytest.mark.gpu
def test_a_new_thread_launches_a_cached_kernel():
    call = CALLS["mul_sum"]
    tensors = call.tensors()
    expected = call(*tensors)
    call(*tensors)  # leaves a free block, so that the thread need not ask the driver
    with ThreadPoolExecutor(1) as pool:
        assert_same([pool.submit(call, *tensors).result()], [expected])


@pytest.mark.gpu
def test_our_kernel_is_the_first_work_of_autograds_thread():
    script = "from torch_calls import CALLS; CALLS['mul_sum'].check(); print('right')"
    path = os.pathsep.join(
        [str(ROOT / "tests"), str(ROOT / "tests/support"), *filter(None, sys.path)]
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "right" in done.stdout, done.stderr


def test_torch_func_gives_first_derivatives_and_refuses_the_rest():
    x = normal(2, 3)

    def total(it):
        return ops.mul_sum(it, it).sum()

    torch.testing.assert_close(torch.func.grad(total)(x), 2 * x)
    y, pull_back = torch.func.vjp(total, x)
    torch.testing.assert_close(pull_back(torch.ones_like(y))[0], 2 * x)
    with pytest.raises(RuntimeError, match="mul_sum has no second derivative"):
        torch.func.grad(lambda it: torch.func.grad(total)(it).sum())(x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(total, (x,), (x,))
    with pytest.raises(RuntimeError, match="vmap"):
        torch.func.vmap(total)(x[None])
