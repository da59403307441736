"""The whole of vLLM on random weights: stock, with its ReplaySSM, and with kernfit.

python -m benchmarks.vllm_whole steps [--batch 1 --batch 64] [--drafts 3]
python -m benchmarks.vllm_whole serve [--requests 256] [--prompt 1024] [--answer 512]
"""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.vllm_engine import (
    add_request,
    in_own_process,
    pages_of,
    scheduler_of,
    start,
)
from kernfit.templates._engines.choice import chosen_package

QWEN3_5_4B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "mtp_num_hidden_layers": 1,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
    },
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SIDES: dict[str, dict[str, Any]] = {
    "vllm": {},
    "replayssm": {"use_replayssm": True},
    "kernfit": {},
}
COMMON = {
    "load_format": "dummy",
    "attention_backend": "FLASH_ATTN",
    "max_num_batched_tokens": 8192,
}
CONTEXT, LONGEST = 128, 1024  # tokens of a prompt, and of a whole request, in `steps`
SETTLING, TIMED, ROUNDS = 16, 48, 3  # steps, steps of a round, and rounds

Figures = dict[str, float]
Model = Annotated[
    Path | None,
    typer.Option(
        exists=True, help="A folder with a config.json. [default: Qwen3.5 4B]"
    ),
]
Sides = Annotated[
    list[str] | None, typer.Option(help=f"Of {', '.join(SIDES)}. [default: all]")
]
Drafts = Annotated[int, typer.Option(min=0, help="From the model's MTP layer.")]
Options = Annotated[str, typer.Option(help="More arguments of vllm.LLM, as JSON.")]
app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)


def add_requests(
    engine: Any, count: int, prompt: int, answer: int, kind: str
) -> list[str]:
    """No two prompts share a prefix. `kind` says which outputs the engine makes."""
    from vllm.sampling_params import RequestOutputKind

    vocabulary = range(engine.model_config.get_vocab_size())
    names = [f"{count}-{it}" for it in range(count)]
    for name in names:
        tokens = random.choices(vocabulary, k=prompt)
        add_request(
            engine, name, tokens, max_tokens=answer, output_kind=RequestOutputKind[kind]
        )
    return names


def now() -> float:
    torch.accelerator.synchronize()
    return time.perf_counter()


def time_steps(engine: Any, batches: list[int]) -> Figures:
    def run(count: int, batch: int) -> float:
        begin = now()
        for _ in range(count):
            engine.step()
        seconds = now() - begin
        if (running := len(scheduler_of(engine).running)) != batch:
            raise RuntimeError(f"{running} requests are running; expected {batch}")
        return 1e3 * seconds / count

    figures = {}
    for batch in batches:
        names = add_requests(engine, batch, CONTEXT, LONGEST - CONTEXT, "FINAL_ONLY")
        run(SETTLING, batch)
        rounds = [run(TIMED, batch) for _ in range(ROUNDS)]
        figures[f"ms a step of {batch}"] = statistics.median(rounds)
        engine.abort_request(names)
        for _ in range(3):  # those that were under way
            engine.step()
    return figures


def time_serving(engine: Any, requests: int, prompt: int, answer: int) -> Figures:
    """All requests arrive at once. A first run, with shorter answers, compiles and tunes."""
    pages = scheduler_of(engine).kv_cache_manager
    for length in (min(answer, 32), answer):
        begin, firsts, tokens, peak = now(), dict[str, float](), 0, 0.0
        add_requests(engine, requests, prompt, length, "DELTA")
        while engine.has_unfinished_requests():
            for it in engine.step():
                firsts.setdefault(it.request_id, time.perf_counter() - begin)
                tokens += len(it.outputs[0].token_ids)
            peak = max(peak, pages.usage)
        seconds = now() - begin
    return {
        "tokens made a second": tokens / seconds,
        "ms to the first token, median": 1e3 * statistics.median(firsts.values()),
        "ms to the first token, longest": 1e3 * max(firsts.values()),
        "% of the pages in use, at most": 100 * peak,
        "tokens in a block": engine.vllm_config.cache_config.block_size,
    }


def measure(
    model: str, options: dict[str, Any], timing: Callable[[Any], Figures]
) -> Figures:
    random.seed(0)
    engine = start(model, **options)
    if chosen_package() and not pages_of(engine):
        raise RuntimeError(
            "kernfit serves no layer: it is not installed, or its warning says why"
        )
    return timing(engine)


def compare(
    timing: Callable[[Any], Figures],
    model: Path | None,
    sides: list[str] | None,
    options: dict[str, Any],
    more: str,
) -> None:
    """Prints each side's figures as they come."""
    if unknown := set(sides or ()) - set(SIDES):
        raise typer.BadParameter(
            f"--side is {min(unknown)}; expected one of {', '.join(SIDES)}"
        )
    try:
        options = COMMON | options | dict(json.loads(more))
    except (TypeError, ValueError) as problem:
        raise typer.BadParameter(f"--options is no JSON object: {problem}") from None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_5_4B))
        for side in sides or SIDES:
            kernels = (chosen_package() or side) if side == "kernfit" else ""
            arguments = str(model or folder), options | SIDES[side], timing
            for name, it in in_own_process(kernels, measure, *arguments).items():
                print(f"{side:10} {it:10.2f} {name}", flush=True)


def decoding(batches: list[int], drafts: int) -> dict[str, Any]:
    """vLLM's options for a full CUDA graph at each of these batches."""
    graphs = [batch * (drafts + 1) for batch in batches]
    speculation = {"method": "mtp", "num_speculative_tokens": drafts}
    return {
        "max_num_seqs": max(batches),
        "speculative_config": speculation if drafts else None,
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": graphs,
        },
    }


@app.command()
def steps(
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="[default: 1, 64, 256]")
    ] = None,
    drafts: Drafts = 0,
    model: Model = None,
    side: Sides = None,
    options: Options = "{}",
) -> None:
    """Time decoding steps at short contexts, without prefix caching."""
    batches = batch or [1, 64, 256]
    own = {"max_model_len": LONGEST, "enable_prefix_caching": False}
    own |= {"kv_cache_memory_bytes": 40 << 30}  # which spares a start its measuring
    compare(
        partial(time_steps, batches=batches),
        model,
        side,
        decoding(batches, drafts) | own,
        options,
    )


@app.command()
def serve(
    requests: Annotated[int, typer.Option(min=1)] = 256,
    prompt: Annotated[int, typer.Option(min=1)] = 1024,
    answer: Annotated[int, typer.Option(min=1)] = 512,
    drafts: Drafts = 0,
    model: Model = None,
    side: Sides = None,
    options: Options = "{}",
) -> None:
    """Time a whole run, with vLLM's defaults for prefix caching and memory."""
    batches = sorted({max(1, requests * it // 8) for it in range(1, 9)})
    own = {"max_model_len": prompt + answer + drafts}
    timing = partial(time_serving, requests=requests, prompt=prompt, answer=answer)
    compare(timing, model, side, decoding(batches, drafts) | own, options)


if __name__ == "__main__":
    app()
