"""The host time of a repeated call, and kernfit's share of that of a training step.

python -m benchmarks.host [OPERATION ...]
"""

from functools import partial
from typing import Any

import torch
import typer

from benchmarks.compare import host_time, step
from benchmarks.lengths import CALLS, Operations, chosen
from kernfit import ops

LENGTH = 4096
STEPPING = ("gated_delta_rule", "gated_delta_mixer", "ssd", "ssd_mixer")


class Idle(torch.autograd.Function):
    """Autograd's own share: it takes the same tensors, and has its results ready."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> Any:
        ctx.gradients = [it.detach() for it in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, *ctx.gradients


def repeated(operation: str, length: int) -> str:
    workload = CALLS[operation](length)
    arguments = workload.options | workload.states
    run = partial(getattr(ops, operation), *workload.inputs, **arguments)
    run()
    return f"{host_time(run):.1f}"


def training(operation: str) -> str:
    workload = CALLS[operation](LENGTH)
    ours = partial(getattr(ops, operation), **workload.options)
    (result,) = step(ours, workload.inputs, (), None)
    arguments = workload.inputs, tuple(range(len(workload.inputs))), result
    # Handing over to autograd's thread takes longer than all the rest, and varies more.
    with torch.autograd.set_multithreading_enabled(False):
        whole, idle = (
            host_time(partial(step, it, *arguments))
            for it in (ours, partial(Idle.apply, result))
        )
    return f"{whole:.0f} | {whole - idle:.0f}"


def main(operations: Operations = None) -> None:
    names = chosen(operations)
    print(f"{torch.cuda.get_device_name()}, {LENGTH} tokens, µs\n")
    print("| Operation | Forward | Decoding | Training step | Our share |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        decoding = repeated(name, 1) if name in STEPPING else ""
        cells = name, repeated(name, LENGTH), decoding, training(name)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
