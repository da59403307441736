"""Runs a function on several real processes, joined by gloo."""

import datetime
import multiprocessing
import os
import tempfile

import torch.distributed as dist
import torch.multiprocessing

PRELOADED = [
    "torch.distributed.tensor",
    "torch.distributed.fsdp",
    "kernfit.ops",
    "pytest",
]


def _rank(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"{folder}/store", count)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=patience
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
