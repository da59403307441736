"""Templates that a careless specializer gets wrong, each with its right value."""

import textwrap

import pytest
import torch
from conftest import DEVICE, GPU
from random_kernels.calls import Call
from random_kernels.harness import Bench, Probe

CALL = Call(rows=3, cols=8, flag=True, level=0, mode="float16")
ENTRIES = {
    "fixed": dict(dtype="fp32", cols=8, flag=True, mode="float16"),
    "multiple": dict(dtype="fp32", cols="multiple of 8", flag=True, mode="float16"),
}
X = torch.arange(24.0).view(3, 8) / 4 - 2
W = 100 + X

# The lines that set `result`, and its right value. `v` is `load(x[row, col])`.
CASES = {
    "a tensor chosen by a branch": (
        "if flag:\n    src = w\nelse:\n    src = x\nresult = load(src[row, col])",
        W,
    ),
    "tensors swapped in a loop": (
        "a, b = x, w\nfor _ in range(row):\n    a, b = b, a\nresult = load(a[row, col])",
        torch.stack([X[0], W[1], X[2]]),
    ),
    "an alias of a tensor that is then narrowed": (
        "whole = w\nw = w[row, :]\nresult = load(whole[0, col]) - load(w[col])",
        W[0] - W,
    ),
    "unused results of different types": (
        "a, b = tl.split(tl.join(v, v))\nresult = a\nif row > 0:\n"
        "    c, d = tl.split(tl.join(col, col))\n    result += c",
        X + torch.arange(8) * (torch.arange(3) > 0)[:, None],
    ),
    "a name that shadows": ("result = first_of_row(row)", X[:, :1]),
    "integer algebra on floats": ("result = tl.abs(v) % 1", X.abs().frac()),
    "a cast that truncates": ("result = ((cols - 3) / 2).to(tl.int32)", 2),
    "a cast that widens": ("result = cols.to(tl.int64) * 2**30", 2**33),
    "a loop with keywords": (
        "result = 0\nfor i in tl.range(cols - 1, -1, step=-1):\n    result += 1",
        8,
    ),
    "a folded value keeps its shape": (
        "result = tl.sum(tl.where(col_ok, 1.0, 0.0))",
        8,
    ),
    "a helper that stores": (
        "unused = mark(row)\ntl.debug_barrier()\nresult = load(z[row, 0])",
        7,
    ),
    "an atomic": (
        "unused = tl.atomic_add(z[row, 1], 5)\ntl.debug_barrier()\nresult = load(z[row, 1])",
        5,
    ),
    "Triton's rounding": ("result = (1 - cols) // 2", -3),
    "a folded value keeps its type": ("result = (v > -9) * 1 + (v > -8) * 1", 2),
    "a fact ends with its name": ("result = tl.sum(col_ok.to(tl.int32))", 3),
    "a string is no dtype": ('result = 1 if mode == "float16" else 0', 1),
}
KEYWORDS = {"a fact ends with its name": "cols=rows"}
HELPERS = """
@triton.jit
def first_of_row(cols):
    return load(x[cols, 0])

@triton.jit
def mark(row):
    store(z[row, 0], 7)
    return row
"""
KERNEL = """
@triton.jit
def case{number}():
    row = tl.program_id(0)
    col = tl.arange(0, 8)
    col_ok = inside(col, cols, 8)
    v = load(x[row, col])
{lines}
    store(y[row, tl.arange(0, 8)], result)
"""


def template():
    """A call's `depth` says whose result it gives."""
    kernels, launches = [], []
    for number, (name, (lines, _)) in enumerate(CASES.items(), 1):
        lines = textwrap.indent(lines, "    ")
        kernels.append(KERNEL.format(number=number, lines=lines))
        launches.append(f"    if depth == {number}:")
        launches.append(f"        case{number}[rows]({KEYWORDS.get(name, '')})")
    return "\n".join([HELPERS, *kernels, "def launch():", *launches, ""])


PROBE = Probe(template(), list(ENTRIES.values()), [CALL])


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("hard_cases"))
    bench.variants = dict(
        zip([*ENTRIES, "generic"], bench.generate(PROBE), strict=True)
    )
    return bench


def arguments(case):
    depth = list(CASES).index(case) + 1
    given = Call(**vars(CALL) | {"depth": depth}).arguments(DEVICE)
    given["z"].zero_()
    return given | {"x": X.to(DEVICE), "w": W.to(DEVICE)}


def right(case):
    return (torch.zeros(3, 8) + CASES[case][1]).tolist()


@pytest.mark.parametrize("variant", [*ENTRIES, "generic"])
@pytest.mark.parametrize("case", CASES)
def test_a_variant_gives_the_right_value(bench, case, variant):
    assert bench.run(bench.variants[variant], arguments(case)).tolist() == right(case)


@pytest.mark.skipif(GPU, reason="the oracle runs in the interpreter")
@pytest.mark.parametrize("case", CASES)
def test_plain_triton_gives_the_right_value(bench, case):
    assert bench.meaning(PROBE, arguments(case)).tolist() == right(case)
