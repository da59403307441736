"""The calls that are compared. Those named "untuned" run on a generic variant."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BF16, FP32 = torch.bfloat16, torch.float32
OFFSETS = [0, 37, 4133, 4134, 12000, 12777, 20001, 29000, 32768]


@dataclass(frozen=True)
class Workload:
    """`trained` are the positions of the inputs that get a gradient.

    `states` are keyword arguments too, of which each contender gets its own copy.
    """

    inputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    trained: tuple[int, ...] = ()
    states: dict[str, Tensor] = field(default_factory=dict)


def normal(*shape: int, dtype: torch.dtype = FP32, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda").mul_(scale).to(dtype)


def mul_sum(*shape: int, train: bool = False) -> Workload:
    inputs = [normal(*shape, dtype=BF16), normal(*shape[:-1], 1, dtype=BF16)]
    return Workload(inputs, trained=(0, 1) * train)


def diag_ssm(
    u: tuple[int, ...],
    H: int,
    N: int,
    dtype: torch.dtype = BF16,
    rotating: bool = False,
    train: bool = False,
) -> Workload:
    damping = 10 ** torch.empty(H, N, device="cuda").uniform_(-3.5, -1)
    A, B, C = torch.exp(-damping), normal(H, N), normal(H, N)
    if rotating:
        A = torch.polar(A, damping * torch.pi * torch.arange(N, device="cuda"))
        B, C = torch.complex(B, normal(H, N)), torch.complex(C, normal(H, N))
    return Workload([normal(*u, dtype=dtype), A, B, C], trained=(0, 1, 2, 3) * train)


def attention(
    *shape: int, packed: bool = False, normalize: bool = False, train: bool = False
) -> Workload:
    q, k, v = (normal(*shape, dtype=BF16) for _ in range(3))
    options: dict[str, Any] = {"normalize": normalize}
    if packed:
        options["cu_seqlens"] = torch.tensor(OFFSETS, device="cuda")
    return Workload(
        [q.abs(), k.abs(), v] if normalize else [q, k, v], options, (0, 1, 2) * train
    )


def block_attention(dtype: torch.dtype) -> Workload:
    inputs = [normal(2, 8, 1024, 128, dtype=dtype).transpose(1, 2) for _ in range(3)]
    return Workload(inputs, {"mask": "block", "chunk_size": 32})


def solve_tril(B: int, T: int, H: int, BT: int, packed: bool = False) -> Workload:
    """FLA needs zeros on and above the diagonal."""
    spans = pairwise(OFFSETS if packed else [0, T])
    place = torch.cat(
        [torch.arange(stop - start, device="cuda") % BT for start, stop in spans]
    )
    A = normal(B, T, H, BT, scale=1 / 8) * (
        torch.arange(BT, device="cuda") < place.view(T, 1, 1)
    )
    offsets = torch.tensor(OFFSETS, device="cuda") if packed else None
    return Workload(
        [A], {"cu_seqlens": offsets, "output_dtype": BF16 if packed else FP32}
    )


def sketched(
    rows: int,
    width: int,
    rank: int,
    dtype: torch.dtype = BF16,
    train: bool = False,
    terms: int = 2,
) -> Workload:
    down = [
        normal(terms, width, rank, dtype=dtype, scale=width**-0.5) for _ in range(2)
    ]
    up = [normal(terms, rank, width, dtype=dtype, scale=rank**-0.5) for _ in range(2)]
    x, bias = normal(rows, width, dtype=dtype), normal(width, dtype=dtype, scale=0.1)
    return Workload([x, down[0], *up, down[1], bias], trained=(0, 1, 2, 5) * train)


def rates(heads: int) -> list[Tensor]:
    """`A_log` and `dt_bias`, drawn as the models initialize them."""
    A, log_dt = (torch.empty(heads, device="cuda") for _ in range(2))
    return [A.uniform_(1, 16).log(), log_dt.uniform_(-6.9, -2.3).exp().expm1().log()]


def delta_rule(
    B: int,
    T: int,
    H: int = 16,
    HV: int = 32,
    K: int = 128,
    V: int = 128,
    dtype: torch.dtype = BF16,
    packed: bool = False,
    train: bool = False,
    kda: bool = False,
) -> Workload:
    q, k = (F.silu(normal(B, T, H, K, dtype=dtype)) for _ in range(2))
    A_log, dt_bias = rates(HV)
    g = -A_log.exp() * F.softplus(normal(B, T, HV) + dt_bias)
    if kda:
        g = -A_log.exp()[:, None] * F.softplus(normal(B, T, HV, K) + dt_bias[:, None])
    v, beta = normal(B, T, HV, V, dtype=dtype), normal(B, T, HV, dtype=dtype).sigmoid()
    options: dict[str, Any] = {"l2norm": True, "output_final_state": not train}
    if packed:
        options["cu_seqlens"] = torch.tensor(OFFSETS, device="cuda")
    states = {"initial_state": normal(B, HV, K, V)} if T == 1 else {}
    return Workload([q, k, v, g, beta], options, tuple(range(5)) * train, states)


def gated_attention(*shape: int, decays: int = 4, train: bool = False) -> Workload:
    """The decay has the first `decays` dimensions of q."""
    inputs = [normal(*shape, dtype=BF16) for _ in range(3)]
    g = F.logsigmoid(normal(*shape[:decays])) / 16
    return Workload([*inputs, g], trained=tuple(range(4)) * train)


def ssd(
    B: int, T: int, groups: int, heads: int, N: int = 128, train: bool = False
) -> Workload:
    (A_log, dt_bias), new = rates(heads), partial(normal, dtype=BF16)
    keys = [new(B, T, groups, N) for _ in range(2)]
    inputs = [
        new(B, T, heads, 64),
        new(B, T, heads),
        -A_log.exp(),
        *keys,
        normal(heads),
    ]
    states = {"state": normal(B, heads, 64, N).mT} if T == 1 else {}
    options = {"dt_bias": dt_bias, "dt_softplus": True}
    return Workload(inputs, options, tuple(range(6)) * train, states)


def selective_scan(
    B: int,
    T: int,
    channels: int = 5120,
    N: int = 16,
    time_last: bool = False,
    train: bool = False,
) -> Workload:
    def new(width: int) -> Tensor:
        tokens = normal(B, T, width, dtype=BF16)
        return tokens.mT.contiguous().mT if time_last else tokens

    x, dt, z = new(channels), new(channels), new(channels)
    A = -torch.arange(1.0, N + 1, device="cuda")
    inputs = [
        x,
        dt,
        A.repeat(channels, 1),
        new(N),
        new(N),
        normal(channels),
    ]
    options = {"z": z, "dt_bias": rates(channels)[1], "dt_softplus": True}
    return Workload(inputs, options, tuple(range(6)) * train)


def ssd_mixer(
    B: int, T: int, groups: int, heads: int, N: int = 128, train: bool = False
) -> Workload:
    (A_log, dt_bias), new = rates(heads), partial(normal, dtype=BF16)
    width, D = heads * 64, heads * 64 + 2 * N * groups
    tokens = [new(B, T, D), new(B, T, width), new(B, T, heads)]
    weights = [
        new(D, 4, scale=0.5),
        new(D),
        -A_log.exp(),
        normal(heads),
        dt_bias,
        new(width),
    ]
    states = {"conv_state": new(B, D, 4), "state": normal(B, heads, 64, N).mT}
    trained = tuple(range(9)) * train
    return Workload(
        tokens + weights, {"groups": groups}, trained, states if T == 1 else {}
    )


def convolution(B: int, T: int, D: int, train: bool = False) -> Workload:
    inputs = [normal(B, T, D, dtype=BF16), normal(D, 4, dtype=BF16, scale=0.5)]
    return Workload(inputs, {"activation": "silu"}, (0, 1) * train)


def gated_norm(*shape: int, train: bool = False) -> Workload:
    inputs = [normal(*it, dtype=BF16) for it in (shape, shape, shape[-1:])]
    return Workload(inputs, trained=(0, 1, 2) * train)


def delta_mixer(
    B: int,
    T: int,
    H: int = 16,
    HV: int = 32,
    K: int = 128,
    V: int = 128,
    train: bool = False,
    kda: bool = False,
) -> Workload:
    D, new = 2 * H * K + HV * V, partial(normal, dtype=BF16)
    tokens = [new(B, T, D), new(B, T, HV, V), new(B, T, HV), new(B, T, HV)]
    weights = [new(D, 4, scale=0.5), *rates(HV), new(V)]
    states = {"conv_state": new(B, D, 4), "state": normal(B, HV, K, V)}
    options: dict[str, Any] = {"key_heads": H}
    if kda:
        tokens[2], weights[2] = new(B, T, HV, K), rates(HV * K)[1].view(HV, K)
        options["activation"] = "sigmoid"
    trained = tuple(range(8)) * train
    return Workload(tokens + weights, options, trained, states if T == 1 else {})


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "mul_sum/small": partial(mul_sum, 32, 2, 256, 256),
    "mul_sum/small, rows of 225": partial(mul_sum, 32, 2, 256, 225),
    "mul_sum/large, rows of 225": partial(mul_sum, 256, 2, 1024, 225),
    "mul_sum/8 experts": partial(mul_sum, 8192, 8, 1, 4096),
    "mul_sum/untuned, rows of 333": partial(mul_sum, 128, 3, 1000, 333),
    "mul_sum/untuned, training": partial(mul_sum, 8192, 6, 1, 3000, train=True),
    "diag_ssm/2048 states, shared input": partial(diag_ssm, (8192,), 1024, 2048, FP32),
    "diag_ssm/real": partial(diag_ssm, (16, 1024, 4096), 1024, 64),
    "diag_ssm/complex": partial(diag_ssm, (16, 1024, 4096), 1024, 32, rotating=True),
    "diag_ssm/fp32": partial(diag_ssm, (16, 1024, 4096), 1024, 64, FP32),
    "diag_ssm/training": partial(diag_ssm, (8, 512, 2048), 512, 64, train=True),
    "diag_ssm/untuned, batch 1": partial(diag_ssm, (1, 768, 8192), 768, 48),
    "linear_attention/block mask, fp32": partial(block_attention, FP32),
    "linear_attention/block mask": partial(block_attention, BF16),
    "linear_attention/heads of 128": partial(attention, 8, 4096, 16, 128),
    "linear_attention/heads of 64": partial(attention, 8, 4096, 32, 64),
    "linear_attention/65,536 tokens": partial(attention, 1, 65536, 4, 128),
    "linear_attention/packed": partial(attention, 1, 32768, 16, 128, packed=True),
    "linear_attention/normalized": partial(attention, 8, 4096, 16, 128, normalize=True),
    "linear_attention/training": partial(attention, 8, 4096, 16, 128, train=True),
    "linear_attention/heads of 256": partial(attention, 8, 4096, 8, 256),
    "linear_attention/untuned, short, heads of 96": partial(attention, 1, 512, 16, 96),
    "solve_tril/16": partial(solve_tril, 4, 8192, 32, 16),
    "solve_tril/32": partial(solve_tril, 4, 8192, 32, 32),
    "solve_tril/64": partial(solve_tril, 4, 8192, 32, 64),
    "solve_tril/64, packed, to bf16": partial(
        solve_tril, 1, 32768, 32, 64, packed=True
    ),
    "solve_tril/untuned, batch 1": partial(solve_tril, 1, 4096, 12, 32),
    "sketched_linear/fp32": partial(sketched, 4096, 8192, 64, FP32),
    "sketched_linear/bf16": partial(sketched, 16384, 4096, 32),
    "sketched_linear/rank 64": partial(sketched, 4096, 8192, 64),
    "sketched_linear/decoding": partial(sketched, 16, 8192, 64),
    "sketched_linear/training": partial(sketched, 16384, 4096, 32, train=True),
    "sketched_linear/untuned, rank 8": partial(sketched, 8192, 3000, 8),
    "sketched_linear/untuned, rank 48": partial(sketched, 20000, 4096, 48),
    "sketched_linear/untuned, rank 256": partial(sketched, 8192, 4096, 256),
    "gated_delta_rule/8,192 tokens": partial(delta_rule, 1, 8192),
    "gated_delta_rule/batch of 8": partial(delta_rule, 8, 4096),
    "gated_delta_rule/packed": partial(delta_rule, 1, 32768, packed=True),
    "gated_delta_rule/512 tokens": partial(delta_rule, 1, 512),
    "gated_delta_rule/few heads": partial(delta_rule, 1, 32768, 2, 8),
    "gated_delta_rule/OLMo Hybrid": partial(delta_rule, 2, 4096, 30, 30, 96, 192),
    "gated_delta_rule/training": partial(delta_rule, 4, 4096, train=True),
    "gated_delta_rule/training, batch 1": partial(delta_rule, 1, 8192, train=True),
    "gated_delta_rule/decoding 1": partial(delta_rule, 1, 1),
    "gated_delta_rule/decoding 64": partial(delta_rule, 64, 1),
    "gated_delta_rule/untuned, heads of 64": partial(
        delta_rule, 4, 4096, 16, 16, 64, 64
    ),
    "gated_delta_rule/untuned, heads of 256": partial(
        delta_rule, 4, 4096, 8, 8, 256, 256
    ),
    "gated_delta_rule/untuned, fp16": partial(delta_rule, 1, 8192, dtype=torch.float16),
    "gated_delta_rule/untuned, KDA with heads of 64": partial(
        delta_rule, 4, 4096, 16, 16, 64, 64, kda=True
    ),
    "gated_delta_rule/KDA": partial(delta_rule, 1, 8192, 32, kda=True),
    "gated_delta_rule/KDA, training": partial(
        delta_rule, 2, 4096, 32, kda=True, train=True
    ),
    "gated_delta_rule/KDA, decoding 64": partial(delta_rule, 64, 1, 32, kda=True),
    "gated_attention/GLA": partial(gated_attention, 8, 2048, 16, 128),
    "gated_attention/GLA, training": partial(
        gated_attention, 8, 2048, 16, 128, train=True
    ),
    "gated_attention/untuned, GLA with heads of 64": partial(
        gated_attention, 8, 2048, 32, 64
    ),
    "gated_attention/untuned, simple GLA": partial(
        gated_attention, 8, 2048, 16, 128, decays=3
    ),
    "ssd/Nemotron-H": partial(ssd, 1, 8192, 8, 128),
    "ssd/training": partial(ssd, 4, 2048, 1, 80, train=True),
    "ssd/decoding 64": partial(ssd, 64, 1, 8, 128),
    "ssd/untuned, states of 256": partial(ssd, 2, 4096, 1, 48, 256),
    "selective_scan/batch": partial(selective_scan, 4, 2048),
    "selective_scan/one sequence": partial(selective_scan, 1, 16384),
    "selective_scan/untuned, time innermost": partial(
        selective_scan, 4, 2048, time_last=True
    ),
    "selective_scan/untuned, states of 64": partial(selective_scan, 2, 4096, 2048, 64),
    "ssd_mixer/Nemotron-H": partial(ssd_mixer, 1, 8192, 8, 128),
    "ssd_mixer/training": partial(ssd_mixer, 4, 2048, 1, 80, train=True),
    "ssd_mixer/decoding 64": partial(ssd_mixer, 64, 1, 8, 128),
    "causal_conv1d/8,192 tokens": partial(convolution, 1, 8192, 8192),
    "causal_conv1d/training": partial(convolution, 4, 4096, 8192, train=True),
    "gated_rms_norm/8,192 tokens": partial(gated_norm, 1, 8192, 32, 128),
    "gated_rms_norm/training": partial(gated_norm, 4, 4096, 32, 128, train=True),
    "gated_delta_mixer/8,192 tokens": partial(delta_mixer, 1, 8192),
    "gated_delta_mixer/training": partial(delta_mixer, 4, 4096, train=True),
    "gated_delta_mixer/decoding 1": partial(delta_mixer, 1, 1),
    "gated_delta_mixer/decoding 64": partial(delta_mixer, 64, 1),
    "gated_delta_mixer/Kimi Linear": partial(delta_mixer, 1, 8192, 32, kda=True),
    "gated_delta_mixer/Kimi Linear, training": partial(
        delta_mixer, 2, 4096, 32, kda=True, train=True
    ),
    "gated_delta_mixer/untuned, OLMo Hybrid": partial(
        delta_mixer, 2, 4096, 30, 30, 96, 192
    ),
}
WORKLOADS |= {
    f"{name}, training": partial(WORKLOADS[name], train=True)
    for name in [
        "gated_delta_rule/untuned, heads of 64",
        "gated_delta_rule/untuned, heads of 256",
        "gated_delta_rule/untuned, KDA with heads of 64",
        "gated_attention/untuned, GLA with heads of 64",
        "ssd/untuned, states of 256",
        "selective_scan/batch",
        "selective_scan/one sequence",
        "selective_scan/untuned, states of 64",
    ]
}
