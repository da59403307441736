"""A server's traffic on one mixer, beside the float64 result of each request."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from conftest import DEVICE

from kernfit import ops
from kernfit.harness.sampling import mapped, relative_error, widened
from kernfit.templates.gated_delta_mixer.reference import reference as delta_reference
from kernfit.templates.ssd_mixer.reference import reference as ssd_reference

TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# H, HV, K and V of Qwen3.5, Kimi Linear and Nemotron 3 Nano
PUBLISHED = {
    "delta": (16, 32, 128, 128),
    "kda": (32, 32, 128, 128),
    "mamba": (8, 64, 128, 64),
}
# By store. All caches but the first are compact, as an engine's are.
MAX_DRAFTS = {"cache": 7, "compact": 3, "undrafted": 0, "pools": 0}


def integers(values, dtype=torch.int32):
    return torch.tensor(list(values), dtype=dtype, device=DEVICE)


class Layer:
    """`kind` is delta, olmo (β up to 2), kda or mamba."""

    def __init__(
        self, kind, H=1, HV=2, K=24, V=10, W=4, dtype=torch.bfloat16, log_rates=(-5, 0)
    ):
        self.kind, self.sizes, self.W, self.dtype = kind, (H, HV, K, V), W, dtype
        self.D = D = 2 * H * K + HV * V
        decays = (HV, K) if kind == "kda" else (HV,)
        window, bias = self.randn(D, W) / 2, self.randn(*decays).float() - 1
        A_log = torch.linspace(*log_rates, HV, device=DEVICE)
        if kind == "mamba":
            self.function, self.reference = ops.ssd_mixer, ssd_reference
            self.shapes = (D,), (HV * V,), (HV,)
            skip = 1 + torch.rand(HV, device=DEVICE)
            self.weights = window, self.randn(D), -A_log.exp(), skip, bias
            self.weights += (self.randn(HV * V),)
            self.options = {"groups": H}
        else:
            self.function, self.reference = ops.gated_delta_mixer, delta_reference
            self.shapes = (D,), (HV, V), decays, (HV,)
            self.weights = window, A_log, bias, self.randn(V)
            self.options = {"key_heads": H} | {
                "olmo": {"beta_activation": "twice_sigmoid"},
                "kda": {"activation": "sigmoid"},
            }.get(kind, {})

    def randn(self, *shape):
        return torch.randn(shape, device=DEVICE).to(self.dtype)

    def tokens(self, count, batch=1):
        return [self.randn(batch, count, *it) for it in self.shapes]

    def __call__(self, tokens, **keywords):
        return self.function(*tokens, *self.weights, **self.options | keywords)

    def truth(self, tokens, **keywords):
        wide = mapped(widened, (*tokens, *self.weights))
        return self.reference(*wide, **self.options | keywords)

    def cache(self, rows, max_drafts=7, **keywords):
        keywords |= dict(width=self.W, dtype=self.dtype, max_drafts=max_drafts)
        if self.kind == "mamba":
            return ops.ssd_cache(rows, *self.sizes, device=DEVICE, **keywords)
        keywords["per_channel"] = self.kind == "kda"
        return ops.delta_cache(rows, *self.sizes, device=DEVICE, **keywords)

    def pools(self, rows, dtype=torch.float32):
        """As vLLM lays them out."""
        _, HV, K, V = self.sizes
        past = torch.zeros(rows, self.W - 1, self.D, dtype=self.dtype, device=DEVICE)
        state = torch.zeros(rows, HV, V, K, dtype=dtype, device=DEVICE)
        return {"conv_state": past.mT, "state": state.mT}

    def own_states(self, rows):
        """As transformers lays them out."""
        state = self.pools(rows)["state"]
        past = torch.zeros(rows, self.D, self.W, dtype=self.dtype, device=DEVICE)
        is_turned = self.kind == "mamba"
        return {"conv_state": past, "state": state if is_turned else state.contiguous()}

    def states(self, store, rows):
        if store == "pools":
            return self.pools(rows)
        return {"cache": self.cache(rows, MAX_DRAFTS[store], compact=store != "cache")}


def tensors_of(states):
    return states["cache"].tensors if "cache" in states else list(states.values())


def spoil(states, rows=slice(None)):
    """With NaN, or -1."""
    for it in tensors_of(states):
        it[rows] = float("nan") if it.is_floating_point() else -1


@dataclass
class Request:
    slot: int
    prompt: int  # tokens still to prefill
    steps: int
    tokens: list = field(default_factory=list)  # those that stand, by call
    results: list = field(default_factory=list)
    accepted: int = 5  # which means nothing without drafts


def serve(layer, store, seed, calls, rows=4, prompts=(1, 5, 9, 30), **keywords):
    """The errors of the requests' results, and of their last states, over all requests."""
    chance, states = random.Random(seed), layer.states(store, rows)
    spoil(states)
    running, pairs = [], {"results": [], "states": []}

    def leave(it):
        history = [torch.cat(part, 1) for part in zip(*it.tokens, strict=True)]
        expected, final = layer.truth(history, output_final_state=True)
        if "cache" in states:
            state = states["cache"].read([it.slot], [it.accepted])[1]
        else:
            state = states["state"][it.slot, None].clone()
        pairs["results"].append((torch.cat(it.results, 1), expected))
        pairs["states"].append((state, final))
        running.remove(it)
        spoil(states, it.slot)

    for _ in range(calls):
        free = sorted(set(range(rows)) - {it.slot for it in running})
        if free and (not running or chance.random() < 0.5):
            sizes = chance.choice(prompts), chance.randint(2, 14)
            running.append(Request(chance.choice(free), *sizes))
        batch = chance.sample(running, chance.randint(1, len(running)))
        batch.insert(chance.randint(0, len(batch)), Request(-1, 0, 1))
        drafts = [min(chance.choice([0, 0, 1, 3, 7]), MAX_DRAFTS[store]) for _ in batch]
        plain = [chance.choice([it.prompt, it.prompt // 2]) for it in batch]
        plain = [n if it.prompt else 1 for it, n in zip(batch, plain, strict=True)]
        lengths = [a + b for a, b in zip(plain, drafts, strict=True)]
        edges = [0, *accumulate(lengths)]
        tokens = layer.tokens(edges[-1] + chance.choice([0, 2]))
        given = {
            "slots": integers(it.slot for it in batch),
            "cu_seqlens": integers(edges),
            "fresh": integers((not it.tokens for it in batch), torch.bool),
            "max_length": chance.choice([max(lengths), max(lengths), None, 1]),
        }
        if MAX_DRAFTS[store]:
            given["drafts"] = integers(drafts)
            given["accepted"] = integers(it.accepted for it in batch)
        y = layer(tokens, **states, **given, **keywords)
        assert not y[:, edges[-1] :].any()
        for it, start, stop, drafted in zip(
            batch, edges, edges[1:], drafts, strict=False
        ):
            if it.slot < 0:
                assert not y[:, start:stop].any()
                continue
            it.accepted = chance.randint(0, drafted or 5)
            kept = slice(start, stop - drafted + min(drafted, it.accepted))
            it.tokens.append([x[:, kept] for x in tokens])
            it.results.append(y[:, kept])
            it.steps -= not it.prompt
            it.prompt = max(0, it.prompt - (stop - start - drafted))
            if not it.steps:
                leave(it)
    for it in [it for it in running if it.tokens]:
        leave(it)
    return {
        name: relative_error(
            *(torch.cat([x.flatten() for x in it]) for it in zip(*each, strict=True))
        )
        for name, each in pairs.items()
    }
