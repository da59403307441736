"""The example of docs/gluon.md as a user's family, right and with mistakes."""

import re

import pytest
import torch
from conftest import DEVICE, GPU, ROOT
from generating import kernfit
from own_family import Own

pytestmark = pytest.mark.host

PAGE = (ROOT / "docs/gluon.md").read_text("utf-8")
KERNELS = re.search(r"(?s)```python\n(.*?)```", PAGE)[1]
DECLARATIONS = """Size("rows", "of both", samples=(170,)), DerivedSize("cols", "64"),
    Input("x", "rows cols"), Output("y", "rows cols")"""
REFERENCE = "def reference(x):\n    return 2 * x\n"
FULL = "        mbarrier.wait(full.index(n % 2), n // 2 & 1)\n"
FREE = "        mbarrier.wait(free.index(n % 2), n // 2 & 1 ^ 1)\n"
WORK = "cdiv(rows, 32)):\n        row, col"
ARRIVE = "        mbarrier.arrive(free.index(n % 2))\n"
INVALIDATE = "        mbarrier.invalidate(free.index(stage))\n"
PAUSE = """    pause = gl.allocate_shared_memory(int64, [1, 1], mbarrier.MBarrierLayout())
    mbarrier.init(pause.index(0), count=1)
"""


def project(folder, *changes):
    kernels = KERNELS
    for old, new in changes:
        assert kernels.count(old) == 1
        kernels = kernels.replace(old, new)
    return Own(folder, DECLARATIONS, kernels, REFERENCE, '[[own]]\nname = "cut"\n')


def test_the_example_passes_and_runs_anywhere(tmp_path):
    own = project(tmp_path)
    assert own.problems() == []
    assert b"(feed, (ring, full, free, x, rows))" in own.generated()["own/cut.py"]
    x = torch.randn(70, 64, device=DEVICE)
    assert torch.equal(own.ops().own(x), 2 * x)


@pytest.mark.skipif(GPU, reason="a GPU would hang")
@pytest.mark.parametrize(
    "changes, problem",
    [
        ([(FULL, "")], "work reads a copy that it has not waited for"),
        ([(FREE, "")], "an arrival at a barrier"),
        ([(ARRIVE, ""), (FULL, FULL + ARRIVE)], "work reads a copy that it has not"),
        ([(ARRIVE, "")], "a deadlock: all wait of feed, the kernel, work"),
        ([("32 * 64 * 4", "32 * 64 * 8")], "a deadlock"),
        ([("[rows, 64], [stride", "[rows + 1, 64], [stride")], "load out of bounds"),
        ([(INVALIDATE, "")], "ends before mbarrier.invalidate"),
        ([(INVALIDATE, 2 * INVALIDATE)], "or once invalid"),
        ([(WORK, WORK.replace("32)", "32) - 1"))], "invalidated before its copies"),
    ],
    ids="unwaited overwritten freed_early never_freed bytes bounds kept twice early".split(),
)
def test_verify_finds_a_mistake(tmp_path, changes, problem):
    problems = project(tmp_path, *changes).problems()
    assert problems and all(re.search(problem, it) for it in problems), problems


@pytest.mark.skipif(GPU, reason="a GPU may have the copy in time")
@pytest.mark.parametrize("waits", [True, False])
def test_a_threads_copy_lands_when_it_is_waited_for(tmp_path, waits):
    copy = """        LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
        row, col = 32 * n + gl.arange(0, 32, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
        cpasync.async_load(ring.index(n % 2), x[row, col], mask=row < rows)
        cpasync.mbarrier_arrive(full.index(n % 2), increment_count=False)
"""
    own = project(
        tmp_path,
        (re.search(r" +mbarrier.expect.*\n.*\n", KERNELS)[0], copy),
        ("full.index(stage), count=1", "full.index(stage), count=128"),
        ("[1], [40]", "[4], [40]"),
        (FULL, FULL * waits),
    )
    assert bool(own.problems()) != waits


@pytest.mark.skipif(GPU, reason="a GPU may have the copy in time")
@pytest.mark.parametrize("reader", [FULL, ""])
def test_a_copy_that_only_another_partition_waits_for(tmp_path, reader):
    """The model then has the right values in time, as a GPU most often does."""
    load = re.search(r" +tma.async_load.*\n", KERNELS)[0]
    stall = "        mbarrier.arrive(pause.index(0))\n"
    own = project(
        tmp_path,
        (load, load + "        mbarrier.wait(full.index(n % 2), n // 2 & 1)  # too\n"),
        (FULL, stall * 2 + reader),
        ("def work(ring, full, free)", "def work(ring, full, free, pause)"),
        ("(work, (ring, full, free))", "(work, (ring, full, free, pause))"),
        ("    gl.warp_specialize", PAUSE + "    gl.warp_specialize"),
        (INVALIDATE, INVALIDATE + "    mbarrier.invalidate(pause.index(0))\n"),
    )
    problems = own.problems()
    assert bool(problems) != bool(reader)
    assert all("work reads a copy that it has not waited" in it for it in problems)


@pytest.mark.skipif(GPU, reason="a GPU may have the copy in time")
@pytest.mark.parametrize("outstanding", [0, 1])
def test_a_group_of_copies_lands_when_it_is_waited_for(tmp_path, outstanding):
    again = f"""        cpasync.async_load(ring.index(n % 2), x[row, col], mask=row_ok)
        cpasync.commit_group()
        cpasync.wait_group({outstanding})
"""
    assert bool(project(tmp_path, (FULL, FULL + again)).problems()) == bool(outstanding)


def test_a_partition_must_be_a_pair(tmp_path):
    own = project(tmp_path, ("(feed, (ring, full, free))", "feed"))
    outcome = kernfit("gen", "--config", own.config)
    assert "a partition is feed; expected (function, (arguments,))" in outcome.err


@pytest.mark.compiles
@pytest.mark.parametrize("warps, status", [("[4, 1]", 0), ("[2, 1]", 1)])
def test_verify_compiles_it(tmp_path, warps, status):
    own = project(tmp_path, ("[2, 16], [4, 1]", f"[2, 16], {warps}"))
    own.generated()
    arguments = "--compile-only --target sm_90 --target sm_80".split()
    assert kernfit("verify", "--config", own.config, *arguments).status == status
