"""Hopper's schedules against the portable kernels, at the sizes of published.py.

python -m benchmarks.schedules [PATTERN ...]
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
import typer

from benchmarks.compare import step
from benchmarks.published import published
from benchmarks.report import Speedups, summary
from benchmarks.workloads import Workload
from kernfit import ops
from kernfit.harness.sampling import relative_error
from kernfit.harness.timing import time_call
from kernfit.kernels._shared.dispatch.steering import Steering, steered
from kernfit.kernels._shared.launch.gpu import gpu_of
from kernfit.kernels._shared.launch.launcher import Launcher
from kernfit.kernels._shared.launch.plan import Plan
from kernfit.kernels._shared.private_triton import is_gluon


def has_gluon(run: Callable[[], object]) -> bool:
    kernels: list[object] = []

    def noting(plan: Plan, device: torch.device) -> Launcher:
        kernels.extend(it.kernel for it in plan.launches)
        return Launcher(plan, device)

    with steered(Steering(backend=noting)):
        run()
    return any(map(is_gluon, kernels))


def both_times(operation: str, workload: Workload) -> tuple[float, float] | None:
    """As a call is dispatched, and without its kernels in Gluon, if it has any. The results must agree."""
    function = partial(getattr(ops, operation), **workload.options)
    upstream = torch.randn_like(step(function, workload.inputs, (), None)[0])
    run = partial(step, function, workload.inputs, workload.trained, upstream)
    if not has_gluon(run):
        return None
    calls = 10 if upstream.numel() < 2**24 else 2  # each holds its own memory
    found, time = run(), time_call(run, calls).microseconds
    gpu = replace(gpu_of(upstream.device), gluon_capability=0)
    with steered(Steering(backend=Launcher, gpu=gpu)):
        if not (error := max(map(relative_error, found, run()))) < 2e-2:
            raise SystemExit(f"error: the results differ by {error:.1e}")
        return time, time_call(run, calls).microseconds


def main(
    patterns: Annotated[
        list[str] | None, typer.Argument(help="Parts of workload names.")
    ] = None,
) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: the comparison needs a GPU, and there is none")
    # autograd cannot capture the default stream
    torch.cuda.set_stream(torch.cuda.Stream())
    ratios: Speedups = {}
    for name, build in published().items():
        if not patterns or any(it in name for it in patterns):
            torch.cuda.empty_cache()  # or each graph's memory stays reserved
            if not (times := both_times(name.partition("/")[0], build())):
                continue
            time, portable = times
            print(f"{name}: {time:.1f} µs, portable {portable:.1f}", flush=True)
            ratios[name] = portable / time, "portable"
    print(summary(ratios))


if __name__ == "__main__":
    typer.run(main)
