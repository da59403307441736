"""One layer's mixer on a server's batches: its GPU time, and the host time of a step.

python -m benchmarks.serving [WORD ...]
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Annotated, Any

import torch
import typer

from benchmarks.compare import host_time
from kernfit import ops
from kernfit.harness.timing import time_eager

# The operation, H, HV, K and V, and its options.
MODELS: dict[str, tuple[str, tuple[int, int, int, int], dict[str, str]]] = {
    "Qwen3.5 4B": ("gated_delta_mixer", (16, 32, 128, 128), {}),
    "Kimi Linear": ("gated_delta_mixer", (32, 32, 128, 128), {"activation": "sigmoid"}),
    "Nemotron 3 Nano": ("ssd_mixer", (8, 64, 128, 64), {}),
    "Qwen3.5 27B": ("gated_delta_mixer", (16, 48, 128, 128), {}),
    "Qwen3.5 397B, one of 8 GPUs": ("gated_delta_mixer", (2, 8, 128, 128), {}),
    "Mamba-2 2.7B": ("ssd_mixer", (1, 80, 128, 64), {}),
}
STATE_BYTES = (
    300 << 20
)  # of all layers that take turns: far more than the L2 cache holds
PERIOD = 16  # calls, in which each journal of steps is folded once

randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
integers = partial(torch.tensor, device="cuda", dtype=torch.int32)


@dataclass(frozen=True)
class Workload:
    """`batch` sequences of `tokens`, of which all but the first are drafts on a cache, and perhaps a `prefill`."""

    model: str
    store: str  # "cache", or the dtype of vLLM's pools
    batch: int
    tokens: int = 1
    prefill: int = 0
    mode: str = ""

    def __str__(self) -> str:
        beside = f" and {self.prefill}" if self.prefill else ""
        return f"{self.model} | {self.store} | {self.batch} × {self.tokens}{beside} | {self.mode}"


def workloads() -> Iterator[Workload]:
    qwen, kimi, nemotron, *others = MODELS
    for model in qwen, kimi, nemotron:
        for tokens, batch in product((1, 4), (1, 16, 64, 256)):
            yield Workload(model, "cache", batch, tokens)
    for model in qwen, nemotron:
        yield from (Workload(model, "float32", it) for it in (1, 16, 64, 256))
        yield Workload(model, "bfloat16", 64)
        yield from (Workload(model, "cache", 64, it) for it in (2, 8))
        yield from (
            Workload(model, "cache", 64, it, mode="out of phase") for it in (1, 4)
        )
        for store in "cache", "float32":
            yield Workload(model, store, 63, prefill=2048)
            yield Workload(model, store, 255, prefill=512)
            yield Workload(model, store, 63, prefill=2048, mode="batch_invariant")
            yield Workload(model, store, 64, mode="batch_invariant")
            yield Workload(model, store, 64, mode="generic")
    for model, tokens in product(others, (1, 4)):
        yield Workload(model, "cache", 64, tokens)


def layer(it: Workload) -> tuple[Callable[..., Any], Callable[[], dict[str, Any]]]:
    """A call that lacks only its states, and what makes those."""
    operation, (H, HV, K, V), options = MODELS[it.model]
    lengths = [it.tokens] * it.batch + [it.prefill] * bool(it.prefill)
    rows, T, D, is_kda = len(lengths), sum(lengths), 2 * H * K + HV * V, bool(options)
    gates, rates = (HV, K) if is_kda else (HV,), torch.linspace(-3, 2, HV).cuda()
    window, bias = randn(D, 4) / 2, randn(gates).float() - 4
    inputs: tuple[Any, ...]
    if operation == "ssd_mixer":
        inputs = randn(1, T, HV * V), randn(1, T, HV), window, None, -rates.exp()
        inputs += randn(HV).float(), bias, randn(HV * V)
        heads, new_cache = {"groups": H}, partial[Any](ops.ssd_cache)
    else:
        inputs = randn(1, T, HV, V), randn(1, T, *gates), randn(1, T, HV)
        inputs += window, rates, bias, randn(V)
        heads, new_cache = {"key_heads": H}, partial(
            ops.delta_cache, per_channel=is_kda
        )
    batch = {
        "slots": torch.randperm(rows).int().cuda(),
        "cu_seqlens": integers([0, *accumulate(lengths)]),
        "max_length": max(lengths),
        "batch_invariant": it.mode == "batch_invariant",
    }
    if it.tokens > 1:  # the last draft is rejected
        batch["drafts"] = integers([it.tokens - 1] * rows)
        batch["accepted"] = integers([it.tokens - 2] * rows)
    call = partial(
        getattr(ops, operation), randn(1, T, D), *inputs, **heads, **options, **batch
    )

    def states() -> dict[str, Any]:
        if it.store != "cache":
            state = randn(rows, HV, V, K).to(getattr(torch, it.store))
            return {"conv_state": randn(rows, 3, D).mT, "state": state.mT}
        cache = new_cache(rows, H, HV, K, V, max_drafts=7, device="cuda")
        for done in range(PERIOD if it.mode == "out of phase" else 0):
            slots = call.keywords["slots"]
            call(cache=cache, slots=slots.where(slots % PERIOD > done, -1))
        return {"cache": cache}

    return call, states


def measure(it: Workload) -> tuple[float, float]:
    """Microseconds a call on the GPU, as the mean of a graph of many, and on the host."""
    operation, (_, HV, K, V), _ = MODELS[it.model]
    call, states = layer(it)
    count = max(2, STATE_BYTES // (it.batch * HV * K * V * 4))
    # Whole periods of a journal: one of 4 tokens with 3 kept is folded every fifth call.
    steps = (
        (PERIOD - it.tokens) // max(1, it.tokens - 1) + 1 if it.store == "cache" else 2
    )
    with ops.force(operation, "generic") if it.mode == "generic" else nullcontext():
        layers, graph = [states() for _ in range(count)], torch.cuda.CUDAGraph()
        call(**layers[0])
        with torch.cuda.graph(graph):
            for _, each in product(range(steps), layers):
                call(**each)
        gpu = statistics.median(time_eager(graph.replay) for _ in range(3))
        return gpu / steps / count, host_time(partial(call, **layers[0]))


def main(words: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Only the rows that hold all `words`."""
    print(f"{torch.cuda.get_device_name()}, µs\n")
    print("| Model | States | Sequences × tokens | Mode | GPU | Host |")
    print("|---|---|---|---|--:|--:|")
    for it in workloads():
        if all(word in str(it) for word in words or ()):
            gpu, host = measure(it)
            print(f"| {it} | {gpu:.1f} | {host:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
