"""Seeded random shapes of each operation, none of which has a specialized variant."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Workload

SHAPES = 15  # of each kind below, each for a forward pass and for training

Pick = Callable[..., Any]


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


def _attention(pick: Pick) -> partial[Workload]:
    heads = pick(4, 8, 12, 16, 24), pick(32, 48, 80, 96, 192)
    return partial(workloads.attention, *_tokens(pick), *heads)


def _solve_tril(pick: Pick) -> partial[Workload]:
    heads = pick(6, 8, 12, 24, 48), pick(16, 32, 64)
    return partial(workloads.solve_tril, *_tokens(pick), *heads)


def _sketched(pick: Pick) -> partial[Workload]:
    sizes = pick(8, 500, 4096, 12000), pick(768, 2048, 3000, 5120), pick(8, 16, 48, 128)
    return partial(workloads.sketched, *sizes, terms=pick(1, 2, 3))


def _key_and_value_heads(pick: Pick) -> tuple[int, int, int, int]:
    H = pick(4, 8, 12, 16)
    sizes = pick((64, 64), (64, 128), (96, 96), (128, 256), (256, 256))
    return H, H * pick(1, 2), *sizes


def _delta_rule(pick: Pick) -> partial[Workload]:
    return partial(workloads.delta_rule, *_tokens(pick), *_key_and_value_heads(pick))


def _kda(pick: Pick) -> partial[Workload]:
    H, _, K, V = _key_and_value_heads(pick)
    return partial(workloads.delta_rule, *_tokens(pick), H, H, K, V, kda=True)


def _gated_attention(pick: Pick) -> partial[Workload]:
    heads = pick(4, 8, 16, 24), pick(64, 80, 96, 256)
    return partial(workloads.gated_attention, *_tokens(pick), *heads, decays=pick(3, 4))


def _mamba(build: Callable[..., Workload], pick: Pick) -> partial[Workload]:
    sizes = pick(1, 2, 8), pick(24, 32, 48, 64), pick(16, 64, 256)
    return partial(build, *_tokens(pick), *sizes)


def _convolution(pick: Pick) -> partial[Workload]:
    return partial(workloads.convolution, *_tokens(pick), pick(1152, 2880, 3200, 5760))


def _gated_norm(pick: Pick) -> partial[Workload]:
    heads = pick((32, 64), (24, 96), (8, 256), (8, 512), (1, 3072))
    return partial(workloads.gated_norm, *_tokens(pick), *heads)


def _delta_mixer(pick: Pick) -> partial[Workload]:
    return partial(workloads.delta_mixer, *_tokens(pick), *_key_and_value_heads(pick))


KINDS: dict[str, Callable[[Pick], partial[Workload]]] = {
    "mul_sum/": _mul_sum,
    "diag_ssm/": _diag_ssm,
    "linear_attention/": _attention,
    "solve_tril/": _solve_tril,
    "sketched_linear/": _sketched,
    "gated_delta_rule/": _delta_rule,
    "gated_delta_rule/KDA, ": _kda,
    "gated_attention/": _gated_attention,
    "ssd/": partial(_mamba, workloads.ssd),
    "ssd_mixer/": partial(_mamba, workloads.ssd_mixer),
    "causal_conv1d/": _convolution,
    "gated_rms_norm/": _gated_norm,
    "gated_delta_mixer/": _delta_mixer,
}
UNTRAINED = ("solve_tril/",)  # no rival has its gradient


def sweep() -> dict[str, Callable[[], Workload]]:
    """By name: the kind, the pass, and after a colon the sizes."""
    found: dict[str, Callable[[], Workload]] = {}
    for kind, draw in KINDS.items():
        for sizes, build in _distinct(draw, random.Random(kind)).items():
            found[f"{kind}forward: {sizes}"] = build
            if kind not in UNTRAINED:
                found[f"{kind}training: {sizes}"] = partial(build, train=True)
    return found


def _distinct(
    draw: Callable[[Pick], partial[Workload]], chance: random.Random
) -> dict[str, partial[Workload]]:
    found: dict[str, partial[Workload]] = {}
    while len(found) < SHAPES:
        build = draw(lambda *choices: chance.choice(choices))
        named = [f"{name}={it}" for name, it in build.keywords.items()]
        found[" ".join([*map(str, build.args), *named])] = build
    return found
