"""Runs a function on several real processes, joined by gloo, or on one GPU with NCCL."""

import datetime
import multiprocessing
import os
import tempfile

import torch.distributed as dist
import torch.multiprocessing
from conftest import GPU, collect_seldom

# The ranks of a mesh. NCCL's cannot share a GPU, and gloo crashes on DTensors there.
RANKS = 1 if GPU else 2
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.tensor.debug",
    "torch.distributed.fsdp",
    "kernfit.ops",
    "kernfit.cli",
    "pytest",
]


def _rank(rank, count, folder, function, arguments):
    collect_seldom()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"{folder}/store", count)
    patience = datetime.timedelta(seconds=120)
    backend = "nccl" if GPU and count == 1 else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=count, timeout=patience
    )
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *arguments):
    """Raises what any of them raises. `function` stands at the top of its module."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank,
            (count, folder, function, arguments),
            count,
            start_method="forkserver",
        )
