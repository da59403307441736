"""Serving's case: after `warmup`, the host time and compilations of lengths never seen.

python -m benchmarks.lengths [OPERATION ...]
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import Annotated

import torch
import triton
import typer

from benchmarks import workloads
from benchmarks.workloads import Workload
from kernfit import ops

COUNT, LONGEST = 1000, 16384
Operations = Annotated[list[str] | None, typer.Argument(help="By default, all.")]

# Each has a specialized variant, at any length.
CALLS: dict[str, Callable[[int], Workload]] = {
    "mul_sum": lambda T: workloads.mul_sum(T, 8, 1, 4096),
    "diag_ssm": lambda T: workloads.diag_ssm((4, 1024, T), 1024, 64),
    "linear_attention": lambda T: workloads.attention(1, T, 16, 128),
    "solve_tril": lambda T: workloads.solve_tril(1, T, 32, 64),
    "sketched_linear": lambda T: workloads.sketched(T, 4096, 32),
    "gated_delta_rule": lambda T: workloads.delta_rule(1, T),
    "gated_attention": lambda T: workloads.gated_attention(1, T, 16, 128),
    "ssd": lambda T: workloads.ssd(1, T, 8, 128),
    "selective_scan": lambda T: workloads.selective_scan(1, T),
    "causal_conv1d": lambda T: workloads.convolution(1, T, 8192),
    "gated_rms_norm": lambda T: workloads.gated_norm(1, T, 32, 128),
    "gated_delta_mixer": lambda T: workloads.delta_mixer(1, T),
    "ssd_mixer": lambda T: workloads.ssd_mixer(1, T, 8, 128),
}


def lengths() -> list[int]:
    """Distinct, and as likely in one octave as in the next."""
    chance, found = random.Random(0), dict[int, None]()
    while len(found) < COUNT:
        found[max(2, int(LONGEST ** chance.random()))] = None
    return list(found)


def host_time(operation: str, workload: Workload) -> float:
    function = getattr(ops, operation)
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*workload.inputs, **workload.options)
    return (time.perf_counter() - start) * 1e6


def measure(operation: str) -> str:
    warmed = ops.warmup(operation, backward=False)
    compiled: list[object] = []
    calls: list[list[float]] = [[], [], []]
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda **it: compiled.append(it["src"])
        for length in lengths():
            workload = CALLS[operation](length)
            for times in calls:
                times.append(host_time(operation, workload))
    new, *again = map(statistics.median, calls)
    rare = statistics.quantiles(calls[0], n=100)[-1]
    cells = [f"{it:.0f}" for it in (new, rare, *again)]
    return f"| {operation} | {' | '.join(cells)} | {warmed} | {len(compiled)} |"


def chosen(operations: list[str] | None) -> list[str]:
    if unknown := set(operations or ()) - set(CALLS):
        raise SystemExit(
            f"error: no operation {min(unknown)!r}; try {', '.join(CALLS)}"
        )
    if not torch.cuda.is_available():
        raise SystemExit("error: this benchmark needs a GPU, and there is none")
    return operations or list(CALLS)


def main(operations: Operations = None) -> None:
    names = chosen(operations)
    print(f"{torch.cuda.get_device_name()}, {COUNT} lengths up to {LONGEST}\n")
    print(
        "| Operation | New µs | 99th percentile | Second call | Third | Warmed up "
        "| Compiled later |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for operation in names:
        print(measure(operation), flush=True)


if __name__ == "__main__":
    typer.run(main)
