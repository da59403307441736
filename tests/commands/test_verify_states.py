"""A user's family with a state: it works as declared, and `verify` finds its faults."""

import pytest
import torch
from conftest import DEVICE, GPU
from own_family import Own

from kernfit.harness import sampling

DECLARATIONS = """
Size("n", "rows", samples=(5, 1)), Size("cols", "", samples=(3,)),
Size("places", "", samples=(7,)), Input("x", "n cols"), State("pool", "places cols"),
Slots("slots", "n", "int64", into="places"),
"""
KERNELS = """
@triton.jit
def add():
    row, col = unravel(tl.program_id(0), n, cols)
    slot = load(slots[row])
    if (slot >= 0) & (slot < places):
        old = load(pool[slot, col])
        store(pool[slot, col], old + load(x[row, col]))

def launch():
    add[n * cols]()
"""
REFERENCE = """
def reference(x, pool, slots):
    live = (slots >= 0) & (slots < len(pool))
    pool[slots[live]] += x[live]
"""
OLD = "old = load(pool[slot, col])"
LAST = "old + load(x[row, col]))"
FAULTS = {
    "wrong contents": (LAST, "old - load(x[row, col]))", "pool has error"),
    "no store": (LAST, f"{LAST[:-1]}, mask=col < 0)", "pool has error"),
    "padding taken for a row": (
        "    if (slot",
        "    slot = tl.where(slot < 0, spare, slot)\n    if (slot",
        "3 elements changed in pool that the reference leaves alone",
    ),
    "a slot beyond the pool": ("slot < places", "slot <= places", "out of bounds"),
    "reads what an earlier program wrote": (
        OLD,
        f"{OLD} + 0.0 * load(pool[slot, 0])",
        "load from pool races another program's store",
    ),
    "reads what a later program writes": (
        OLD,
        f"{OLD} + 0.0 * load(pool[slot, tl.minimum(col + 1, cols - 1)])",
        "store to pool races another program's load",
    ),
}
# The last row of the pool that no slot names.
SPARE = """    spare = tl.zeros_like(slot)
    for place in range(places):
        taken = tl.zeros_like(slot)
        for other in range(n):
            taken += (load(slots[other]) == place).to(int64)
        spare = tl.where(taken == 0, place, spare)
"""


def own(folder, kernels=KERNELS, entries=""):
    return Own(folder, DECLARATIONS, kernels, REFERENCE, entries)


def test_a_sound_family_passes(tmp_path):
    assert own(tmp_path, entries="[[own]]\ncols = 3\n").problems() == []


@pytest.mark.host
@pytest.mark.skipif(GPU, reason="faulty kernels run only under the interpreter")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, tmp_path):
    old, new, words = FAULTS[fault]
    new = SPARE * ("spare" in new) + new
    problems = own(tmp_path, KERNELS.replace(old, new)).problems()
    assert any(words in it for it in problems), problems


def test_a_store_in_a_gap_is_found_without_the_interpreter(tmp_path):
    """As on a GPU, where no access is watched."""
    project = own(tmp_path)
    project.generated()
    entry = project.out / "own/op.py"
    stray = "    pool.as_strided([2], [1], 0).zero_() if not pool.is_meta else None\n"
    entry.write_text(
        entry.read_text().replace("    OPERATION(", stray + "    OPERATION(")
    )
    project.generated = lambda: None
    assert "2 elements changed in the gaps or margins of pool" in project.problems()[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_generated_function_changes_its_state(compiled, tmp_path):
    function = own(tmp_path).ops().own
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    x = torch.tensor([[1.0], [2], [3]], device=DEVICE)
    pool = torch.full([3, 1], 7.0, device=DEVICE)
    assert function(x, pool, torch.tensor([2, -1, 0], device=DEVICE)) is None
    assert pool.flatten().tolist() == [10, 7, 8] and pool._version > 0


def test_a_state_that_convert_copies_is_refused(tmp_path):
    project = own(tmp_path)
    project.generated()
    written = (project.out / "own/op.py").read_text().partition("\n")[2]
    copying = "_describe, lambda x, pool, slots: (x, pool.clone(), slots))"
    (project.family / "op.py").write_text(written.replace("_describe)", copying))
    x = torch.ones(1, 1, device=DEVICE)
    with pytest.raises(TypeError, match="pool is changed in place, but the `convert`"):
        project.ops().own(x, x.clone(), x[0].long())


@pytest.mark.host
def test_declarations_that_cannot_work_are_refused(tmp_path):
    project = own(tmp_path)
    path = project.family / "family.py"
    sound = path.read_text()
    for text, words in [
        (sound + "BACKWARD = Backward()", "every call changes pool in place"),
        (sound.replace('"int64"', '"dtype"'), "slots must have one dimension and an"),
        (sound.replace('into="places"', 'into="rows"'), "slots uses 'rows'"),
    ]:
        path.write_text(text)
        assert words in project.refusal()


@pytest.mark.host
@pytest.mark.parametrize("count, rows", [(1, 5), (2, 5), (9, 20), (9, 4), (3, 0)])
def test_sample_slots_are_distinct_and_padded(count, rows):
    slots = sampling.slots(count, rows).tolist()
    live = [it for it in slots if 0 <= it < rows]
    assert len(slots) == count and len(set(live)) == len(live) >= min(rows, 1)
    assert (-1 in slots, rows in slots) == (count > 1, count > 2)
