"""Whole models with random weights, as transformers runs them and after `accelerate`.

python -m benchmarks.models [MODEL ...] [--liger]

transformers uses fla-core, mamba-ssm and causal-conv1d if they are installed.
With `--liger`, both sides also use Liger's kernels.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import transformers
import typer

import kernfit

VOCABULARY, TOKENS, ROUNDS = 1024, 8192, 5
RIVALS = ("fla", "mamba_ssm", "causal_conv1d")
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5 2B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "Mamba-2 780M": {
        "model_type": "mamba2",
        "num_hidden_layers": 48,
        "hidden_size": 1536,
        "num_heads": 48,
        "n_groups": 1,
        "tie_word_embeddings": False,
    },
}


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    """The median on the clock, after one call that is not counted."""
    stamps = []
    for _ in range(1 + repeats):
        run()
        torch.cuda.synchronize()
        stamps.append(time.perf_counter())
    return 1e3 * statistics.median(
        torch.tensor(stamps, dtype=torch.float64).diff().tolist()
    )


def training_step(model: Any, ids: torch.Tensor) -> None:
    model(ids, use_cache=False).last_hidden_state.float().square().mean().backward()
    model.zero_grad()


def one_round(model: Any) -> dict[str, float]:
    ids = torch.randint(VOCABULARY, (1, TOKENS), device="cuda")
    found, infer = {}, partial(model.eval(), use_cache=True)
    with torch.inference_mode():
        found["Prefill, ms"] = milliseconds(partial(infer, ids), 1)
        _, cache = infer(ids[:, :512]).items()
        step = partial(infer, ids[:, :1], **dict([cache]))
        found["Decoding, ms"] = milliseconds(step, 15)
        del cache, step
    torch.cuda.reset_peak_memory_stats()
    step = partial(training_step, model.train(), ids.view(2, -1))
    found["Training, ms"] = milliseconds(step, 1)
    return found | {"Training, GB": torch.cuda.max_memory_allocated() / 1e9}


def apply_liger(model: Any) -> None:
    """Liger has no patch for Mamba-2, so there its norm takes the place of each block's."""
    from liger_kernel import transformers as liger

    if model.config.model_type != "mamba2":
        liger.apply_liger_kernel_to_qwen3_5(
            model=model, fused_linear_cross_entropy=False
        )
        return
    for owner, name in [*((it, "norm") for it in model.layers), (model, "norm_f")]:
        stock = getattr(owner, name)
        norm = liger.LigerRMSNorm(
            len(stock.weight), stock.variance_epsilon, in_place=False
        )
        norm.weight = stock.weight
        setattr(owner, name, norm)


def compare(name: str, liger: bool) -> list[str]:
    """The two sides take turns, as the host's speed drifts."""
    config = transformers.AutoConfig.for_model(**CONFIGS[name], vocab_size=VOCABULARY)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    if liger:
        apply_liger(model)
    rounds = [
        [one_round(change(model)) for change in (kernfit.restore, kernfit.accelerate)]
        for _ in range(ROUNDS)
    ]
    lines = []
    for job in rounds[0][0]:
        stock, ours = (
            statistics.median(it[job] for it in side)
            for side in zip(*rounds, strict=True)
        )
        lines.append(
            f"| {name} | {job} | {stock:.1f} | {ours:.1f} | {stock / ours:.2f} |"
        )
    return lines


def main(
    patterns: Annotated[list[str] | None, typer.Argument()] = None,
    liger: Annotated[
        bool, typer.Option("--liger", help="Apply Liger to both sides")
    ] = False,
) -> None:
    names = [it for it in CONFIGS if any(part in it for part in patterns or [""])]
    if not names:
        raise SystemExit(f"error: no such model; try {', '.join(CONFIGS)}")
    if not torch.cuda.is_available():
        raise SystemExit("error: this benchmark needs a GPU, and there is none")
    if liger and not find_spec("liger_kernel"):
        raise SystemExit("error: --liger needs `pip install --no-deps liger-kernel`")
    torch.backends.cuda.enable_cudnn_sdp(False)  # which plans anew at each length
    installed = ", ".join(filter(find_spec, RIVALS)) or "no other kernels"
    both = "; both sides have Liger" * liger
    print(f"{torch.cuda.get_device_name()}; stock has {installed}{both}\n")
    print("| Model | Measure | Stock | kernfit | Ratio |\n|---|---|--:|--:|--:|")
    for name in names:
        print("\n".join(compare(name, liger)), flush=True)


if __name__ == "__main__":
    typer.run(main)
