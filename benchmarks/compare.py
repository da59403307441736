"""Times kernfit beside its rivals on one GPU, checks every result, and draws the chart.

python -m benchmarks.compare [PATTERN ...] [--sweep] [--published] [--out FOLDER]
"""

import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.published import published
from benchmarks.report import draw, markdown, speedups, summary
from benchmarks.rivals import HAS_FLA, Function, rivals
from benchmarks.sweep import sweep
from benchmarks.workloads import WORKLOADS, Workload
from kernfit import ops
from kernfit.family.loading import load_families
from kernfit.harness import sampling
from kernfit.harness.timing import copy_bandwidth, time_call

ROOT = Path(__file__).resolve().parent.parent


def step(
    function: Function,
    inputs: list[torch.Tensor],
    trained: tuple[int, ...],
    upstream: Any,
) -> list[Any]:
    """The result, then the gradients of the trained inputs."""
    if trained:
        inputs = [
            it.detach().requires_grad_(i in trained) for i, it in enumerate(inputs)
        ]
    result = function(*inputs)
    result = result[0] if isinstance(result, tuple) else result
    if not trained:
        return [result]
    gradients = torch.autograd.grad(
        result, [inputs[i] for i in trained], upstream.to(result.dtype)
    )
    return [result.detach(), *gradients]


def host_time(run: Function) -> float:
    def batches() -> Iterator[float]:
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(10):
                run()
            yield (time.perf_counter() - start) * 1e5

    return statistics.median(batches())


def compare(operation: str, workload: Workload) -> dict[str, Any]:
    source = load_families(ROOT)[operation]
    inputs, options, trained = workload.inputs, workload.options, workload.trained
    ours = partial(getattr(ops, operation), **options)

    def with_states(function: Function, convert: Function = torch.clone) -> Function:
        states = {name: convert(it.clone()) for name, it in workload.states.items()}
        return partial(function, **states)

    (result,) = step(with_states(ours), inputs, (), None)
    upstream = torch.randn_like(result)
    reference = partial(sampling.reference_of(source.folder).reference, **options)
    exact = with_states(reference, sampling.widened)
    truth = step(exact, [sampling.widened(it) for it in inputs], trained, upstream)

    moved = [
        *inputs,
        result,
        *(inputs[i] for i in trained),
        *[upstream] * bool(trained),
        *[*workload.states.values()] * 2,
    ]
    checked = source.backward if trained and source.backward else source
    tolerance = checked.spec.tolerance[str(result.dtype).removeprefix("torch.")]
    row: dict[str, Any] = {
        "inputs": " ".join(str(list(it.shape)) for it in inputs[:2]),
        "variant": ops.explain(
            operation, *inputs, **options, **workload.states
        ).variant,
        "floor": sum(it.nbytes for it in moved) / copy_bandwidth(),
        "tolerance": tolerance,
        "runs": {},
    }
    contenders: dict[str, Function] = {"kernfit": ours, **rivals(operation, options)}
    for name, function in contenders.items():
        run = partial(step, with_states(function), inputs, trained, upstream)
        try:
            error = max(map(sampling.relative_error, run(), truth))
            row["runs"][name] = {
                "error": error,
                "host": host_time(run),
                "gpu": time_call(run).microseconds,
            }
        except Exception as problem:
            if function is ours:
                raise
            print(f"{name} failed: {type(problem).__name__}: {str(problem)[:200]}")
    return row


def main(
    patterns: Annotated[
        list[str] | None, typer.Argument(help="Parts of workload names.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="Where the table, JSON and chart go.")
    ] = ROOT
    / "build"
    / "bench",
    shapes: Annotated[
        bool, typer.Option("--sweep", help="Random shapes that no variant is cut for.")
    ] = False,
    models: Annotated[
        bool, typer.Option("--published", help="Published models' heads and shards.")
    ] = False,
) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: the comparison needs a GPU, and there is none")
    if not HAS_FLA:
        print("fla-core is not installed, so FLA is left out: pip install '.[bench]'")
    torch._dynamo.config.recompile_limit = 100
    torch.cuda.set_stream(
        torch.cuda.Stream()
    )  # autograd cannot capture the default one
    packages = ["torch", "triton", *["fla-core"] * HAS_FLA]
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "versions": {it: metadata.version(it) for it in packages},
        "copy_terabytes_a_second": copy_bandwidth() / 1e6,
        "workloads": {},
    }
    out.mkdir(parents=True, exist_ok=True)
    swept = (sweep() if shapes else {}) | (published() if models else {})
    for name, build in (swept or WORKLOADS).items():
        if not patterns or any(it in name for it in patterns):
            torch.manual_seed(0)
            row = results["workloads"][name] = compare(name.partition("/")[0], build())
            print(
                name,
                {who: round(it["gpu"], 1) for who, it in row["runs"].items()},
                flush=True,
            )
            (out / "results.json").write_text(json.dumps(results, indent=1))
    if not results["workloads"]:
        raise SystemExit(f"error: no workload's name holds any of {patterns}")
    tables = [summary(speedups(results))] * bool(swept) + [markdown(results)]
    (out / "results.md").write_text("\n".join(tables), "utf-8")
    title = f"Speed against the best accurate rival, {results['card']}"
    draw(speedups(results), title, out / "speedups.png")
    print(f"The table and the chart are in {out}")


if __name__ == "__main__":
    typer.run(main)
