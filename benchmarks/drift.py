"""How far decoding on a 16-bit `state` drifts from decoding on an fp32 one.

python -m benchmarks.drift [--steps 4096] [--kernels]
"""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from kernfit import ops

SIZE = 128  # of a key and of a value
LAST = 32  # steps whose outputs are compared
MEMORIES = 10, 100, 1000, math.inf  # tokens in which a head's state decays by e
DTYPES = torch.float32, torch.float16, torch.bfloat16


def simulated(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None
) -> Tensor:
    """A step as the kernels take it: in fp32, and then rounded into `state`."""
    S = state.float() * g.exp()[..., None, None]
    if beta is not None:
        v = beta[..., None] * (v - (k[..., None] * S).sum(-2))
    S += k[..., None] * v[..., None, :]
    state.copy_(S)
    return (q[..., None] * S).sum(-2)


def real(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None
) -> Tensor:
    token = q[None], k[None], v[None], g[None]
    if beta is None:
        return ops.gated_attention(*token, scale=1, state=state)[0][0]
    return ops.gated_delta_rule(*token, beta[None], scale=1, state=state)[0][0]


def errors(delta: bool, steps: int, kernels: bool) -> list[Tensor]:
    """For each 16-bit dtype, each head's. Keys have unit length, and β is a sigmoid."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    g, step = -1 / torch.tensor([MEMORIES], device=device), (
        real if kernels else simulated
    )
    states = [g.new_zeros(*g.shape, SIZE, SIZE, dtype=it) for it in DTYPES]
    torch.manual_seed(0)
    outputs = []
    for _ in range(steps):
        q, k, v = torch.randn(3, *g.shape, SIZE).to(device)
        beta = torch.randn(g.shape).sigmoid().to(device) if delta else None
        token = q, F.normalize(k, dim=-1), v, g, beta
        outputs.append(torch.cat([step(it, *token) for it in states]))
    exact, *rounded = torch.cat(outputs[-LAST:], -1)
    return [(it - exact).norm(dim=-1) / exact.norm(dim=-1) for it in rounded]


def main(
    steps: int = 4096,
    kernels: Annotated[
        bool, typer.Option(help="Run them, and not a simulation.")
    ] = False,
) -> None:
    print(f"| Recurrence | State | {' | '.join(map(str, MEMORIES))} |")
    for name, delta in ("Delta rule", True), ("Gated attention", False):
        for dtype, row in zip(DTYPES[1:], errors(delta, steps, kernels), strict=True):
            print(f"| {name} | {dtype} | {' | '.join(f'{it:.1e}' for it in row)} |")


if __name__ == "__main__":
    typer.run(main)
