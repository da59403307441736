"""The limits that Triton checks when it loads a kernel, checked without a GPU."""

import re
import subprocess
import tempfile
from typing import Any

from ..arithmetic import cdiv
from ..private_triton import cuobjdump, tensor_memory

MOST_THREADS = 1024
MOST_REGISTERS = 255  # of a thread
# An NVIDIA SM divides its warps among four schedulers, each with these registers.
SCHEDULERS, REGISTERS = 4, 16384


def exceeded(compiled: Any, shared_memory: int) -> str | None:
    """Why a GPU of the kernel's target would refuse it, if it would."""
    metadata = compiled.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    for needed, available, unit in (
        (metadata.shared, shared_memory, "bytes of shared memory"),
        (*tensor_memory(compiled), "columns of tensor memory"),
        (threads, MOST_THREADS, "threads"),
        (_registers(compiled), SCHEDULERS * REGISTERS, "registers"),
    ):
        if needed > available:
            return f"{compiled.name} needs {needed} {unit}; the GPU has {available}"
    return None


def _registers(compiled: Any) -> int:
    """Those that a program takes, or 0 where they are sure to fit.

    The compilers keep within the GPU's unless `maxnreg` tells NVIDIA's otherwise.
    """
    threads = 32 * SCHEDULERS * cdiv(compiled.metadata.num_warps, SCHEDULERS)
    if (
        "cubin" not in compiled.asm
        or threads * MOST_REGISTERS <= SCHEDULERS * REGISTERS
    ):
        return 0
    return threads * 8 * cdiv(usage(compiled, "REG"), 8)  # given out in eights


def usage(compiled: Any, resource: str) -> int:
    """What a thread of an NVIDIA kernel uses: "REG" in registers, "STACK" in bytes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [cuobjdump(), "-res-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True)
    return max(map(int, re.findall(rf"{resource}:(\d+)", listing.stdout)))
