"""What launch code may know about the GPU."""

import functools
from dataclasses import dataclass

import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Card:
    architecture: str
    processors: int
    shared_memory: int


# Few processors, so that small inputs reach the split and the unsplit algorithms.
INTERPRETER = Card("interpreter", 8, 99 * 1024)


@functools.cache
def card_of(device: torch.device) -> Card:
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        target = driver.get_current_target()
    properties = driver.utils.get_device_properties(device.index)
    return Card(
        f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch),
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
    )
