"""What launch code may know about the GPU."""

import functools
import re
from dataclasses import dataclass

import torch

from ..private_triton import current_target, interpreting, sms_and_shared_memory
from ..supported import LEAST_CAPABILITY

INTERPRETED = interpreting()


@dataclass(frozen=True)
class Gpu:
    architecture: str
    processors: int  # SMs, under the name that heuristics use
    shared_memory: int
    gluon_capability: int = 0  # as `cuda_capability`, where kernels in Gluon may run

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def cuda_capability(self) -> int:
        """90 for sm_90. It is 0 wherever NVIDIA's own instructions cannot run."""
        number = re.match(r"sm_(\d+)", self.architecture)
        return int(number[1]) if number and not INTERPRETED else 0


# Few SMs, so that small inputs reach the split and the unsplit algorithms.
INTERPRETER = Gpu("interpreter", 8, 99 * 1024)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER
    with torch.cuda.device(device):
        target = current_target()
    if target.backend == "cuda" and target.arch < LEAST_CAPABILITY:
        raise RuntimeError(
            f"{device} has compute capability {target.arch / 10}; "
            f"kernfit's kernels need {LEAST_CAPABILITY / 10} or later"
        )
    return Gpu(
        f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch),
        *sms_and_shared_memory(device.index),
        target.arch if target.backend == "cuda" else 0,
    )
