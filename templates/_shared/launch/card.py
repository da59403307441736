"""What launch code may know about the GPU."""

import functools
import re
from dataclasses import dataclass

import torch

from ..private_triton import current_target, interpreting, processors_and_shared_memory

INTERPRETED = interpreting()


@dataclass(frozen=True)
class Card:
    architecture: str
    processors: int
    shared_memory: int

    @property
    def cuda_capability(self) -> int:
        """90 for sm_90. It is 0 wherever NVIDIA's own instructions cannot run."""
        number = re.match(r"sm_(\d+)", self.architecture)
        return int(number[1]) if number and not INTERPRETED else 0


# Few processors, so that small inputs reach the split and the unsplit algorithms.
INTERPRETER = Card("interpreter", 8, 99 * 1024)


@functools.cache
def card_of(device: torch.device) -> Card:
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER
    with torch.cuda.device(device):
        target = current_target()
    return Card(
        f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch),
        *processors_and_shared_memory(device.index),
    )
