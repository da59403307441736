"""The operations under `torch.compile`, as custom ops and in CUDA graphs."""

import shutil

import pytest
import torch
from conftest import DEVICE, GPU, ROOT
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch_calls import (
    CALLS,
    FAMILIES,
    LENGTHS,
    TOLERANCES,
    assert_close,
    assert_same,
    flat,
    leaves,
    offsets,
    operation,
    outcome,
    weights,
)

from kernfit import ops
from kernfit.harness.loading import Package


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Cached graphs would hide a change to the ops' shapes or gradients."""
    torch.compiler.reset()
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def together(names):
    """One function that makes all these calls, and a maker of its tensors."""
    counts = [len(CALLS[name].tensors()) for name in names]

    def function(*tensors):
        results, start = [], 0
        for name, count in zip(names, counts, strict=True):
            results.append(CALLS[name](*tensors[start : start + count]))
            start += count
        return results

    return function, lambda n: [it for name in names for it in CALLS[name].tensors(n)]


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_length(name):
    call, counter = CALLS[name], CompileCounterWithBackend("aot_eager")
    function = compiled(call.apply, counter, dynamic=True)
    counts = []
    for length in LENGTHS:
        call.check(lambda *it: function(ops, *it), call.tensors(length))
        counts.append(counter.frame_count)
    # Dynamo traces the first call twice where a float, such as `eps`, has a default.
    traces = (
        2 if name in ("gated_delta_mixer", "gated_rms_norm", "ssd", "ssd_mixer") else 1
    )
    assert counts == [traces] * len(LENGTHS)


@pytest.mark.skipif(GPU, reason="on a GPU these lengths only compile more kernels")
def test_lengths_on_either_side_of_a_tile_share_a_graph():
    function, make = together(FAMILIES)
    counter, counts = CompileCounterWithBackend("aot_eager"), set()
    fast = compiled(function, counter, dynamic=True)
    for length in (21, 2, 64, 65):
        assert_same(flat(fast(*make(length))), flat(function(*make(length))))
        counts.add(counter.frame_count)
    assert counts == {2}  # both for the first call, as above


@pytest.mark.compiles
def test_inductor_gives_the_eager_results_and_gradients():
    function, make = together(["mul_sum", *list(CALLS)[len(FAMILIES) :]])
    counter = CompileCounterWithBackend("inductor")
    fast = compiled(function, counter, dynamic=True)
    for length in LENGTHS[:2]:
        assert_close(outcome(fast, make(length)), outcome(function, make(length)), 1e-5)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_scale_may_be_an_argument_or_come_from_a_size(backend):
    def attend(q, k, v, scale):
        given, _ = ops.linear_attention(q, k, v, scale)
        return given, ops.linear_attention(q, k, v, q.shape[-1] ** -0.25)[0]

    counter = CompileCounterWithBackend(backend)
    fast = compiled(attend, counter, dynamic=True)

    def compare(length, scale):
        tensors = CALLS["linear_attention"].tensors(length)
        found = outcome(lambda *it: fast(*it, scale), tensors)
        assert_close(found, outcome(lambda *it: attend(*it, scale), tensors), 1e-5)
        return counter.frame_count

    assert compare(LENGTHS[0], 0.3) == compare(LENGTHS[1], 0.3)
    if backend == "aot_eager":
        compare(LENGTHS[0], 0.7)


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, monkeypatch):
    call, seen = CALLS[name], []
    target = operation(call.family)
    run = type(target).__call__

    def spy(self, tensors, options):
        seen.extend([*self.custom_ops._own(self.readable(tensors)), *options])
        return run(self, tensors, options)

    with monkeypatch.context() as patch:
        patch.setattr(type(target), "__call__", spy)
        call(*call.tensors())
    args = [leaves([it])[0] if torch.is_tensor(it) else it for it in seen]
    report = torch.library.opcheck(target.custom_ops.op, (*args, True))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", FAMILIES)
def test_only_compiled_calls_enter_the_custom_op(name):
    def entered(function):
        with torch.autograd.profiler.profile() as profile:
            outcome(function, call.tensors())
            call(*call.tensors())
        names = {it.name for it in profile.function_events}
        return {it.partition("::")[2] for it in names if it.startswith("kernfit_")}

    call = CALLS[name]
    assert not entered(call)
    fast = compiled(lambda *it: call(*it))
    outcome(fast, call.tensors())  # tracing, which enters the op too, is over by then
    assert entered(fast) == {name, f"{name}_backward"}


@pytest.mark.parametrize("name", ["linear_attention", "sketched_linear", "mul_sum"])
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_is_as_in_eager_mode(name, inside):
    def mixed(function):
        def wrapped(*tensors):
            with torch.autocast(DEVICE, torch.bfloat16):
                return function(*tensors)

        return wrapped

    call = CALLS[name]
    fast = compiled(mixed(call)) if inside else mixed(compiled(lambda *it: call(*it)))
    assert_same(outcome(fast, call.tensors()), outcome(mixed(call), call.tensors()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    function, make = together(FAMILIES)
    with mode():
        tensors = make(LENGTHS[0])
        assert_same(flat(compiled(function)(*tensors)), flat(function(*tensors)))


def test_checkpointing_inside_a_graph():
    function, make = together(FAMILIES)
    fast = compiled(lambda *it: checkpoint(function, *it, use_reentrant=False))
    assert_same(outcome(fast, make(LENGTHS[0])), outcome(function, make(LENGTHS[0])))


def test_a_frozen_input_and_an_unused_state():
    call = CALLS["linear_attention"]
    q, k, v = call.tensors()

    def attend(v):
        return ops.linear_attention(q, k, v, output_final_state=True)[0]

    assert_close(outcome(compiled(attend), [v]), call.truth([q, k, v])[::3], 1e-4)


def test_an_empty_batch_with_one_gradient():
    x0, x1 = CALLS["mul_sum"].tensors(0)
    y, gradient = outcome(compiled(lambda it: ops.mul_sum(x0, it)), [x1])
    assert (y.shape, gradient.shape) == ((0, 5), (0, 3, 1))


def test_a_bad_call_is_named_while_compiling():
    q, k, v = CALLS["linear_attention"].tensors()
    with pytest.raises(Exception, match=r"k has shape \[1, 5, 2, 8\]"):
        compiled(ops.linear_attention)(q, k[:, :5], v)


def test_export():
    function, make = together(FAMILIES)

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return flat(function(*tensors))

    tensors = tuple(make(LENGTHS[0]))
    exported = torch.export.export(Model(), tensors).module()
    assert_same(exported(*tensors), Model()(*tensors))


def test_two_packages_share_a_process_and_a_graph(tmp_path):
    """Each call must run its own package's code, so one copy's gradients are doubled."""
    folder = shutil.copytree(ROOT / "generated", tmp_path / "kernels")
    package = Package(folder)
    other, theirs = package.module("ops"), package.module("mul_sum.op").OPERATION
    call, ours = CALLS["mul_sum"], operation("mul_sum")
    around = theirs.backward.around
    theirs.backward.around = lambda *args: [2 * it for it in around(*args)]
    mul_sum = other.mul_sum

    def both(x0, x1):
        return ops.mul_sum(x0, x1) + mul_sum(x0, x1)

    y, *gradients = call.truth(call.tensors())
    for function in (both, compiled(both)):
        found = outcome(function, call.tensors())
        assert_close(found, [2 * y, *(3 * it for it in gradients)], 1e-5)
    assert theirs.forward.cache and theirs.forward.cache is not ours.forward.cache


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_graph_of_both_passes_follows_its_inputs(name):
    call = CALLS[name]
    static = leaves(call.tensors())
    inputs = [it for it in static if it.requires_grad]
    upstream = weights(flat(call(*call.tensors())))

    def step():
        results = flat(call(*static))
        gradients = torch.autograd.grad(results, inputs, upstream)
        return [it.detach() for it in (*results, *gradients)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    for it in static:
        moved = it.detach() * 0.75 if it.requires_grad else offsets(0, 12, LENGTHS[0])
        it.detach().copy_(moved)
    graph.replay()
    torch.cuda.synchronize()
    expected = call.truth([it.detach() for it in static])
    assert_close(found, expected, TOLERANCES[call.family])


@pytest.mark.gpu
def test_reduce_overhead():
    function, make = together(FAMILIES)
    fast = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skipped = counters["cudagraph_skips"]
    for step in range(4):  # warm up, record, then replay
        tensors = [it * 0.9**step for it in make(LENGTHS[0])]
        torch.compiler.cudagraph_mark_step_begin()
        found = [it.cpu() for it in outcome(fast, tensors)]
        assert_close(found, outcome(function, tensors), 1e-5)
    assert counters["cudagraph_skips"] == skipped
