"""The time of a first call, in a new process with an empty Triton cache.

python -m benchmarks.startup [OPERATION ...]
"""

import multiprocessing
import os
import tempfile
import time
from functools import partial

import torch
import typer

from benchmarks.lengths import CALLS, Operations, chosen
from kernfit import ops

LENGTH = 4096


def first_calls(operation: str) -> str:
    workload = CALLS[operation](LENGTH)
    inputs = [it.requires_grad_() for it in workload.inputs]
    function = partial(getattr(ops, operation), **workload.options)
    # Autograd's first pass imports much of torch, whatever it differentiates.
    torch.autograd.grad(inputs[0] * 2, inputs[0], inputs[0])
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        start = time.perf_counter()
        result = function(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        torch.cuda.synchronize()
        middle = time.perf_counter()
        result.backward(result)
        torch.cuda.synchronize()
        return f"{middle - start:.1f} | {time.perf_counter() - middle:.1f}"


def main(operations: Operations = None) -> None:
    names = chosen(operations)
    print("| Operation | Forward s | Then backward s |\n|---|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, cells in zip(names, pool.imap(first_calls, names), strict=True):
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
