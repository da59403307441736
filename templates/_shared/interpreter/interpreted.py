"""Runs a plan under `TRITON_INTERPRET=1`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..launch.launcher import Results, allocate
from ..launch.plan import Buffer, Launch, Plan
from ..signature import Tensors
from .mend import mend

LOCK = mend()


@dataclass(eq=False)
class Interpreted:
    plan: Plan
    device: torch.device

    def __call__(self, tensors: Tensors, pointers: list[int]) -> Results:
        results = allocate(self.plan, self.device)
        workspace = torch.empty(
            self.plan.workspace, dtype=torch.uint8, device=self.device
        )
        for launch in self.plan.launches:
            interpret(launch, [*tensors, *results, workspace])
        return results


def resolve(arg: Any, operands: Tensors) -> Any:
    """The tensor that a buffer stands for; any other argument as it is."""
    if not isinstance(arg, Buffer):
        return arg
    tensor = operands[arg.operand]
    assert tensor is not None
    if arg.operand == len(operands) - 1:
        tensor = tensor[arg.offset : arg.offset + arg.nbytes]
    elif arg.offset:
        first = tensor.storage_offset() + arg.offset // tensor.element_size()
        tensor = tensor.detach().as_strided([1], [1], first)
    return tensor.detach().view(arg.dtype)


def interpret(launch: Launch, operands: Tensors) -> None:
    args = [resolve(arg, operands) for arg in launch.args]
    with LOCK, np.errstate(all="ignore"):  # a GPU does not warn of masked lanes either
        launch.kernel[(launch.programs,)](*args)
