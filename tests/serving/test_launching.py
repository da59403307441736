"""Launches, compilations and graphs of the serving call."""

from importlib import import_module
from itertools import accumulate

import pytest
import torch
from traffic import PUBLISHED, Layer, integers, tensors_of

from kernfit import ops
from kernfit.kernels._samples import OPERATIONS
from kernfit.kernels._shared.dispatch import warmup
from kernfit.kernels._shared.dispatch.explain import call_of
from kernfit.kernels._shared.dispatch.steering import Steering, steered
from kernfit.kernels._shared.launch.gpu import Gpu
from kernfit.kernels._shared.launch.launcher import allocate

H100 = Gpu("sm_90", 132, 232448, 90)
KINDS = pytest.mark.parametrize("kind", PUBLISHED)


def batch_of(lengths, **counts):
    return {
        "slots": integers(range(len(lengths))),
        "cu_seqlens": integers([0, *accumulate(lengths)]),
        **{name: integers([it] * len(lengths)) for name, it in counts.items()},
    }


def compilation(launch):
    """What a kernel is compiled for: its constants, pointers, and integers that are 1 or multiples of 16."""
    function, kernel = launch.kernel.fn, launch.kernel
    options = getattr(kernel, "kwargs", None) or vars(
        kernel
    )  # of an interpreted one, or a compiled one
    plain = options["do_not_specialize"] or ()
    found = []
    for name, it in zip(kernel.arg_names, launch.args, strict=True):
        if name in function.__annotations__ or it is None:
            found.append(it)
        elif type(it) is int and name not in plain:
            found.append((it == 1, it % 16 == 0))
        elif hasattr(it, "aligned"):
            found.append((it.dtype, it.aligned))
    return function, *launch.options.items(), *found


def planned(layer, states, lengths, **keywords):
    """The variant and the launches of a call on an H100."""
    plans = []

    def backend(plan, device):
        plans.append(plan)
        return lambda *_: allocate(plan, device)

    device = layer.weights[0].device
    tokens = [
        torch.empty(1, sum(lengths), *it, dtype=layer.dtype, device=device)
        for it in layer.shapes
    ]
    with steered(Steering({}, backend=backend, gpu=H100)):
        layer(tokens, **states, **keywords)
    return plans[0].module.rpartition(".")[2], plans[0].launches


@KINDS
@pytest.mark.parametrize("length", [1, 4])
def test_a_step_or_a_verify_is_one_launch_and_for_mamba_two(kind, length):
    layer, lengths = Layer(kind, *PUBLISHED[kind]), [length] * 5
    batch = batch_of(lengths, drafts=length - 1, accepted=0)
    variant, launches = planned(
        layer, layer.states("cache", 5), lengths, max_length=length, **batch
    )
    assert variant.endswith("_cache") and len(launches) == 1 + (kind == "mamba")


@pytest.mark.parametrize(
    "kind, store",
    [*((it, "cache") for it in PUBLISHED), ("delta", "pools"), ("mamba", "pools")],
)
def test_a_models_batches_need_the_24_kernels_of_warmup(kind, store, monkeypatch):
    layer, kernels = Layer(kind, *PUBLISHED[kind]), set()
    states, prefills = layer.states(store, 3), [
        [],
        [9],
        [500],
        [3000],
        [40, 40],
        [1100] * 2,
        [1100] * 5,
    ]
    for lengths in (
        [1] * n + it for n in (0, 1, 2, 7, 16, 200) for it in prefills if n or it
    ):
        counts = (
            {"drafts": 1, "accepted": 1}
            if store == "cache" and len(lengths) % 2
            else {}
        )
        batch = batch_of(lengths, **counts)
        batch |= (
            {"fresh": batch["slots"] > 0, "max_length": max(lengths)}
            if sum(lengths) % 3
            else {}
        )
        for invariant in (False, True):
            variant, launches = planned(
                layer, states, lengths, batch_invariant=invariant, **batch
            )
            assert variant.endswith(store)
            kernels.update(map(compilation, launches))

    monkeypatch.setattr(warmup, "identity", compilation)
    first = dict(**states, **batch_of([1] * 3), **layer.options)
    tokens, name = layer.tokens(3), layer.function.__name__
    dispatcher, call = call_of(layer.function, *tokens, *layer.weights, **first)
    table = import_module(f"kernfit.kernels.{name}.table")
    chosen = next(it for it in dispatcher.variants if it.name == variant)
    seen = [call.facts | {"batch_invariant": it} for it in (False, True)]
    warming = warmup.Warming(table, chosen, OPERATIONS[name], H100, seen)
    warm = {compilation(it.launches[0]) for it in warming.plans(warming.launchers[0])}
    assert kernels <= warm and len(warm) <= 24


def test_warmup_names_the_variants_that_it_has():
    with pytest.raises(ValueError, match="no specialized variant 'x'; .*mamba2_cache"):
        ops.warmup("ssd_mixer/x")


@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_a_compiled_call_is_one_graph(kind):
    layer = Layer(kind)
    eager, compiled = layer.cache(2), layer.cache(2)

    def call(tokens, cache, batch, max_length):
        return layer(
            tokens,
            cache=cache,
            max_length=max_length,
            out=torch.empty_like(tokens[1]),
            **batch,
        )

    torch.compiler.reset()
    function = torch.compile(call, fullgraph=True, backend="aot_eager")
    for lengths in ([3, 12], [3, 3]):
        tokens, batch = layer.tokens(sum(lengths)), batch_of(
            lengths, drafts=2, accepted=1
        )
        y = function(tokens, compiled, batch, max(lengths))
        assert torch.equal(y, call(tokens, eager, batch, max(lengths)))
    assert all(map(torch.equal, eager.tensors, compiled.tensors))


@pytest.mark.gpu
@KINDS
@pytest.mark.parametrize("store", ["cache", "pools"])
def test_a_graph_replays_with_other_lengths_slots_and_counts(kind, store):
    layer = Layer(kind, *PUBLISHED[kind])
    counts = {"drafts": 0, "accepted": 0} if store == "cache" else {}
    tokens, batch, graph = (
        layer.tokens(200),
        batch_of([50] * 4, **counts),
        torch.cuda.CUDAGraph(),
    )
    eager, replayed = layer.states(store, 4), layer.states(store, 4)
    layer(tokens, **layer.states(store, 4), **batch)
    with torch.cuda.graph(graph):
        y = layer(tokens, **replayed, **batch)
    for n, lengths in enumerate([[1, 1, 4, 190], [4] * 4, [0, 100, 9, 3]]):
        for name, it in batch_of(lengths, **dict.fromkeys(counts, n + 1)).items():
            batch[name].copy_(it.roll(n) if name == "slots" else it)
        graph.replay()
        assert torch.equal(y, layer(tokens, **eager, **batch))
    assert all(map(torch.equal, tensors_of(eager), tensors_of(replayed)))
