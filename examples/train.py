"""Trains a small model to repeat the token that it saw a few steps earlier.

On a GPU:            python examples/train.py
Tiny, without one:   TRITON_INTERPRET=1 python examples/train.py
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, softplus

from kernfit import ops
from kernfit.nn import S4D, SKLinear

VOCABULARY, DELAY = 4, 2


class Model(nn.Module):
    """A state-space layer, linear attention and a sketched linear layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.ssm = S4D(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = SKLinear(width, width, num_terms=1, low_rank=max(1, width // 8))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.ssm(self.embedding(tokens).mT).mT  # [batch, length, width]
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        o, _ = ops.linear_attention(softplus(q), softplus(k), v, normalize=True)
        return self.head(x + self.mix(gelu(x + o.flatten(2))))


def train(
    device: str, steps: int, batch: int, length: int, width: int, heads: int
) -> list[float]:
    """The loss at each step, each on a fresh batch."""
    torch.manual_seed(0)
    model = Model(width, heads).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.4 / width)
    losses = []
    for step in range(steps):
        tokens = torch.randint(VOCABULARY, (batch, length)).to(device)
        loss = cross_entropy(model(tokens)[:, DELAY:].mT, tokens[:, :-DELAY])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % max(1, steps // 10) == 0 or step == steps - 1:
            print(f"step {step:4}  loss {losses[-1]:.4f}")
    return losses


SMALL = {"steps": 200, "batch": 16, "length": 256, "width": 128, "heads": 4}
TINY = {"steps": 12, "batch": 1, "length": 128, "width": 8, "heads": 1}

if __name__ == "__main__":
    device, sizes = ("cuda", SMALL) if torch.cuda.is_available() else ("cpu", TINY)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    train(device, **vars(parser.parse_args()))
