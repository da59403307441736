"""The recurrences at the heads of published models and of their shards, from short calls to long."""

from collections.abc import Callable
from functools import partial

from benchmarks import workloads
from benchmarks.workloads import Workload

# Key heads or groups, and value heads.
QWEN = [(16, 16), (16, 32), (16, 48), (16, 64)]
KIMI = [(32, 32)]
MAMBA = [(8, 64), (8, 128), (1, 48), (1, 80)]
KINDS: dict[str, tuple[Callable[..., Workload], list[tuple[int, int]]]] = {
    "gated_delta_rule/Qwen": (workloads.delta_rule, QWEN),
    "gated_delta_rule/Kimi": (partial(workloads.delta_rule, kda=True), KIMI),
    "ssd/Mamba-2": (workloads.ssd, MAMBA),
}
RANKS = (1, 2, 4, 8)
TOKENS = [(1, 256), (1, 2048), (1, 65536), (4, 4096), (16, 1024), (64, 256)]


def published() -> dict[str, Callable[[], Workload]]:
    """By name: the operation, the models and the pass, and after a colon the sizes."""
    found: dict[str, Callable[[], Workload]] = {}
    for kind, (build, models) in KINDS.items():
        shards = {(max(1, H // n), HV // n) for H, HV in models for n in RANKS}
        for H, HV in sorted(shards):
            for B, T in TOKENS:
                sizes, one = f"{B} {T} {H} {HV}", partial(build, B, T, H, HV)
                found[f"{kind} forward: {sizes}"] = one
                found[f"{kind} training: {sizes}"] = partial(one, train=True)
    return found
