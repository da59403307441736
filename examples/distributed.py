"""Trains on sequences that are split among the ranks, with the weights sharded by FSDP2.

On GPUs:              torchrun --nproc-per-node 2 examples/distributed.py
Tiny, without any:    TRITON_INTERPRET=1 torchrun --nproc-per-node 2 examples/distributed.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, logsigmoid

from kernfit import ops

VOCABULARY = 4


class Model(nn.Module):
    """A convolution and a delta rule, which both continue from the rank before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.window = nn.Conv1d(width, width, 4, groups=width, bias=False)
        self.projection = nn.Linear(width, 3 * width + 2)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        group, weight = dist.group.WORLD, self.window.weight[:, 0]
        x, _ = ops.causal_conv1d(self.embedding(tokens), weight, process_group=group)
        head = self.projection(x)[:, :, None]
        q, k, v = head[..., 2:].chunk(3, -1)
        g, beta = logsigmoid(head[..., 0]), head[..., 1].sigmoid()
        o, _ = ops.gated_delta_rule(q, k, v, g, beta, l2norm=True, process_group=group)
        return self.head(x + o[:, :, 0])


def train(device: str, steps: int, segment: int, width: int) -> list[float]:
    """To repeat the token before. Returns the loss at each step."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank draws the same sequence, and keeps its segment
    model = Model(width)
    fully_shard(model, mesh=init_device_mesh(device, (ranks,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.8 / width)
    losses = []
    for step in range(steps):
        sequence = torch.randint(VOCABULARY, [1, ranks * segment + 1])
        own = sequence[:, rank * segment :][:, : segment + 1].to(device)
        loss = cross_entropy(model(own[:, 1:]).mT, own[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / ranks)
        if rank == 0:
            print(f"step {step:4}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        train("cuda", steps=100, segment=4096, width=128)
    else:
        dist.init_process_group("gloo")
        train("cpu", steps=12, segment=16, width=8)
    dist.destroy_process_group()
