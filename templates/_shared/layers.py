"""What layers share."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from .checks import is_sharded


def count(name: str, value: Any) -> int:
    """A layer's size, as a positive `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < 1:
        raise ValueError(f"{name} is {value}; expected at least 1")
    return operator.index(value)


def blank(tensor: Tensor) -> Tensor:
    """An uninitialized plain tensor like it, whole even if it is sharded."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


@torch.no_grad()
def assign(layer: nn.Module, **values: Tensor) -> None:
    """Set parameters and buffers. The ranks of a sharded layer all take the first's values."""
    sharded: Any = next(filter(is_sharded, layer.parameters()), None)
    for name, value in values.items():
        target = getattr(layer, name)
        if sharded is not None:
            from torch.distributed.tensor import distribute_tensor

            if is_sharded(target):
                value = distribute_tensor(value, target.device_mesh, target.placements)
            else:
                value = distribute_tensor(value, sharded.device_mesh).to_local()
        target.copy_(value)
