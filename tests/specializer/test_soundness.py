"""Random templates under random assumptions give what plain Triton gives, bit for bit.

`make test` runs 20, and `make test-soundness` 300 others. For a longer run:
make test-soundness SOUNDNESS_EXAMPLES=2000 SOUNDNESS_SEED=2
"""

import os
from random import Random

import pytest
from conftest import GPU
from hypothesis import Phase, given, reject, seed, settings
from hypothesis import strategies as st
from random_kernels.calls import Call
from random_kernels.harness import Bench, Probe, probe
from random_kernels.reducing import reduced
from triton.runtime.errors import InterpreterError

pytestmark = pytest.mark.skipif(GPU, reason="only the interpreter is exact to the bit")

EXAMPLES = int(os.environ.get("SOUNDNESS_EXAMPLES", 20))
SEED = int(os.environ.get("SOUNDNESS_SEED", 0))
SHARD = 50  # examples in one test, so that workers can share a long run


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("soundness"))


@pytest.mark.parametrize("first", range(0, EXAMPLES, SHARD))
def test_each_variant_means_what_plain_triton_does(bench, first):
    failures = {}  # Hypothesis runs a failure again, and reducing it is slow

    @seed(SEED + first)
    @settings(
        max_examples=min(SHARD, EXAMPLES - first),
        deadline=None,
        database=None,
        phases=[Phase.generate],
    )
    @given(st.integers(0, 2**32))
    def check(number):
        whole = probe(Random(f"{SEED + first} {number}"))
        try:
            fault = None if failures else bench.fault(whole)
        except InterpreterError:  # one in some hundreds is no valid Triton
            reject()
        if fault:
            failures[number] = reduced(bench, whole, fault)
        if number in failures:
            least, fault = failures[number]
            pytest.fail(f"{fault.kind}: {fault.message}\n\n{least}", pytrace=False)

    check()


@pytest.mark.parametrize(
    "wrong",
    ["cols + 1", "cols.to(tl.int64)", "cols + tl.zeros([1], tl.int32)"],
    ids=["value", "dtype", "shape"],
)
def test_a_difference_is_noticed(bench, monkeypatch, wrong):
    text = (
        "@triton.jit\ndef kernel():\n    store(y[0, 0], 1)\n"
        "    tl.device_print('cols', {})\ndef launch():\n    kernel[1]()\n"
    )
    right, other = (Probe(text.format(it), [], [Call(1, 1)]) for it in ("cols", wrong))
    monkeypatch.setattr(bench, "generate", lambda _: Bench.generate(bench, other))
    assert bench.fault(other) is None
    assert bench.fault(right).kind == "differs"
