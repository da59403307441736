"""The comparison's results as a table and as a chart."""

import statistics
from pathlib import Path
from typing import Any

# By workload: the rival's time over ours, and the rival.
Speedups = dict[str, tuple[float, str]]


def best_rival(row: dict[str, Any]) -> str | None:
    """The fastest one whose result is within the tolerance."""
    runs = row["runs"]
    accurate = [
        it for it in runs if it != "kernfit" and runs[it]["error"] <= row["tolerance"]
    ]
    return min(accurate, key=lambda it: runs[it]["gpu"], default=None)


def markdown(results: dict[str, Any]) -> str:
    lines = [
        "| Workload | First inputs | Floor µs | kernfit µs | Error | Best rival | µs | Error | Ratio |",
        "|---|---|--:|--:|--:|---|--:|--:|--:|",
    ]
    for name, row in results["workloads"].items():
        ours, rival = row["runs"]["kernfit"], best_rival(row)
        cells = [name.replace("/", ": "), f"`{row['inputs']}`", f"{row['floor']:.0f}"]
        cells += [f"{ours['gpu']:.1f}", f"{ours['error']:.0e}"]
        if rival:
            theirs = row["runs"][rival]
            cells += [rival, f"{theirs['gpu']:.1f}", f"{theirs['error']:.0e}"]
            cells.append(f"{theirs['gpu'] / ours['gpu']:.2f}")
        lines.append(f"| {' | '.join(cells + ['-'] * (9 - len(cells)))} |")
    return "\n".join(lines) + "\n"


def speedups(results: dict[str, Any]) -> Speedups:
    """Over the best rival, for each workload that has one."""
    return {
        name: (row["runs"][rival]["gpu"] / row["runs"]["kernfit"]["gpu"], rival)
        for name, row in results["workloads"].items()
        if (rival := best_rival(row))
    }


def summary(ratios: Speedups) -> str:
    """A row for the workloads whose names agree up to a colon."""
    groups: dict[str, list[tuple[float, str]]] = {}
    for name, (ratio, _) in ratios.items():
        kind, _, sizes = name.partition(": ")
        groups.setdefault(kind.replace("/", ": "), []).append((ratio, sizes))
    lines = [
        "| Kind | Shapes | Best | Median | Worst | At |",
        "|---|--:|--:|--:|--:|---|",
    ]
    for kind, rows in groups.items():
        median, (worst, sizes) = statistics.median(it for it, _ in rows), min(rows)
        cells = " | ".join(f"{it:.2f}" for it in (max(rows)[0], median, worst))
        lines.append(f"| {kind} | {len(rows)} | {cells} | {sizes} |")
    return "\n".join(lines) + "\n"


def draw(found: Speedups, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {name.replace("/", ": "): it for name, it in found.items()}
    figure = Figure(figsize=(9, 1.2 + 0.25 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, (ratio, rival) in enumerate(ratios.values()):
        axes.barh(
            place, ratio - 1, left=1, color="#2a6f97" if ratio >= 1 else "#bc4b51"
        )
        axes.text(
            max(ratio, 1) * 1.03, place, f"{ratio:.2f}× {rival}", va="center", size=8
        )
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{it}×" for it in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios), size=8)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, size=10)
    figure.savefig(path, dpi=110)
