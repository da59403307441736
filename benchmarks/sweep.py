"""Seeded random shapes of each operation, none of which has a specialized variant."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Workload

SHAPES = 15  # of each kind below, each for a forward pass and for training

Pick = Callable[..., Any]
Build = Callable[..., Workload]
Draw = Callable[[Pick], partial[Workload]]


def _tokens(pick: Pick) -> tuple[int, int]:
    """A batch and a length, with 1,000 to 16,384 tokens in all."""
    length = pick(1000, 1536, 2048, 3001, 4096, 8192)
    return pick(*range(1, 16384 // length + 1)), length


def _mul_sum(pick: Pick) -> partial[Workload]:
    batch, rows = pick((32, 197), (64, 256), (16, 1000), (4096, 1), (9000, 1))
    cols = pick(768, 2880, 5000) if rows == 1 else pick(64, 197, 333, 512)
    return partial(workloads.mul_sum, batch, pick(2, 3, 4, 6, 8), rows, cols)


def _diag_ssm(pick: Pick) -> partial[Workload]:
    (batch, length), H = _tokens(pick), pick(256, 384, 768, 1024)
    N, rotating = pick(8, 16, 48, 128), pick(False, True)
    return partial(workloads.diag_ssm, (batch, H, length), H, N, rotating=rotating)


def _sketched(pick: Pick) -> partial[Workload]:
    sizes = pick(8, 500, 4096, 12000), pick(768, 2048, 3000, 5120), pick(8, 16, 48, 128)
    return partial(workloads.sketched, *sizes, terms=pick(1, 2, 3))


def _layers(build: Build, *layers: Sequence[int], **options: Any) -> list[Draw]:
    """Each at random batches and lengths. They are few, as the rivals tune themselves
    for minutes on each."""

    def draw(sizes: Sequence[int], pick: Pick) -> partial[Workload]:
        return partial(build, *_tokens(pick), *sizes, **options)

    return [partial(draw, it) for it in layers]


# Key heads, value heads, and the size of each.
DELTA = [(16, 16, 64, 64), (12, 24, 96, 96), (4, 8, 128, 256), (8, 8, 256, 256)]
MAMBA = [(1, 24, 16), (2, 48, 64), (8, 64, 256)]  # groups, heads, states

KINDS: dict[str, list[Draw]] = {
    "mul_sum": [_mul_sum],
    "diag_ssm": [_diag_ssm],
    "linear_attention": _layers(
        workloads.attention, (24, 32), (12, 48), (16, 80), (8, 96), (4, 192)
    ),
    "solve_tril": _layers(
        workloads.solve_tril, (6, 64), (8, 16), (12, 32), (24, 64), (48, 16)
    ),
    "sketched_linear": [_sketched],
    "gated_delta_rule": [
        *_layers(workloads.delta_rule, *DELTA),
        *_layers(workloads.delta_rule, (12, 12, 64, 128), kda=True),
    ],
    "gated_attention": [
        *_layers(workloads.gated_attention, (24, 64), (8, 96), (4, 256)),
        *_layers(workloads.gated_attention, (16, 80), (4, 256), decays=3),
    ],
    "ssd": _layers(workloads.ssd, *MAMBA),
    "ssd_mixer": _layers(workloads.ssd_mixer, *MAMBA),
    "selective_scan": _layers(
        workloads.selective_scan, (1536, 8), (3000, 16), (4096, 32)
    ),
    "causal_conv1d": _layers(workloads.convolution, [1152], [2880], [3200], [5760]),
    "gated_rms_norm": _layers(
        workloads.gated_norm, (32, 64), (24, 96), (8, 256), (8, 512), (1, 3072)
    ),
    "gated_delta_mixer": _layers(workloads.delta_mixer, *DELTA),
}
UNTRAINED = ("solve_tril",)  # no rival has its gradient


def sweep() -> dict[str, Callable[[], Workload]]:
    """By name: the operation, the pass, and after a colon the sizes."""
    found: dict[str, Callable[[], Workload]] = {}
    for kind, draws in KINDS.items():
        for sizes, build in _distinct(draws, random.Random(kind)).items():
            found[f"{kind}/forward: {sizes}"] = build
            if kind not in UNTRAINED:
                found[f"{kind}/training: {sizes}"] = partial(build, train=True)
    return found


def _distinct(draws: list[Draw], chance: random.Random) -> dict[str, partial[Workload]]:
    found: dict[str, partial[Workload]] = {}
    for count, draw in enumerate(islice(cycle(draws), SHAPES)):
        while len(found) == count:
            build = draw(lambda *choices: chance.choice(choices))
            named = [f"{name}={it}" for name, it in build.keywords.items()]
            found[" ".join([*map(str, build.args), *named])] = build
    return found
