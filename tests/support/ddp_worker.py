"""One of two processes that train both layers: `ddp_worker.py RANK DEVICE FOLDER`."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from kernfit.nn import S4D, SKLinear


def main(rank, device, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.manual_seed(rank)  # so that the signs, too, differ until they are broadcast
    model = torch.nn.Sequential(S4D(2), SKLinear(21, 6, 2, 3)).to(device)
    shared = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def gradients(module, u):
        module.zero_grad()
        module(u).square().mean().backward()
        return [it.grad.cpu().clone() for it in module.parameters()]

    first, second = (torch.randn(2, 2, 21).to(device) for _ in range(2))
    gradients(shared, first)
    optimizer.step()
    report = {
        "own": gradients(copy.deepcopy(model), second),
        "shared": gradients(shared, second),
        "state": [it.cpu() for it in model.state_dict().values()],
    }
    torch.save(report, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
