"""Atomic addition, also of bf16, which Triton's interpreter lacks."""

import ctypes
from typing import Any

import numpy as np
import torch
import triton.language as tl


def add_atomically(pointers: Any, tile: Any, mask: Any) -> None:
    if tile.dtype != tl.bfloat16:
        tl.atomic_add(pointers, tile, mask)
        return
    active = np.broadcast_to(mask.handle.data, pointers.handle.data.shape)
    addresses = pointers.handle.data[active].astype(np.int64)
    if addresses.size:
        first = int(addresses.min())
        span = (ctypes.c_char * (int(addresses.max()) + 2 - first)).from_address(first)
        added = torch.from_numpy(tile.handle.data[active].view(np.int16))
        torch.frombuffer(span, dtype=torch.bfloat16).index_add_(
            0, torch.from_numpy((addresses - first) // 2), added.view(torch.bfloat16)
        )
