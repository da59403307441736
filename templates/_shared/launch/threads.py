"""Compiles kernels side by side.

Threads suffice: the compiler's passes and the assembler run without the GIL.
"""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from ..private_triton import make_caches
from .compiler import identity
from .plan import Launch

_LOADED: set[Hashable] = set()


def compiler_pool() -> ThreadPoolExecutor:
    if hasattr(os, "sched_getaffinity"):
        return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 32))
    return ThreadPoolExecutor()


def make_shareable(launch: Launch, device: torch.device) -> None:
    """Triton makes these on first use, which two threads must not both try."""
    with torch.cuda.device(device):
        make_caches(launch.kernel, device.index)


def load_ahead(
    launches: Iterable[Launch], device: torch.device, load: Callable[[Launch], object]
) -> None:
    """Fill Triton's caches with `load`, if several of the kernels are new.

    Failures are dropped, as the caller meets them again when it loads each in turn.
    """
    keyed = {(device, identity(it)): it for it in launches}
    new = [it for key, it in keyed.items() if key not in _LOADED]
    _LOADED.update(keyed)
    if len(new) < 2 or torch.cuda.is_current_stream_capturing():
        return

    def load_on_device(launch: Launch) -> None:
        with torch.cuda.device(device):
            load(launch)

    for launch in new:
        make_shareable(launch, device)
    # No thread starts once Python has begun to exit.
    with contextlib.suppress(RuntimeError), compiler_pool() as pool:
        for launch in new:
            pool.submit(load_on_device, launch)
