"""Functions with stated operands, functions of launch(), and heuristics as functions."""

import runpy

import pytest
import torch
from conftest import DEVICE
from own_family import Own

from kernfit.family.loading import BUILT_IN

DECLARATIONS = """
Size("n", ""), Input("x", "n"), Input("w", "n"), Output("y", "n"), Knob("BLOCK", block, (4, 8, 16)),
"""
HEURISTIC = """
LARGEST = 16

def rounded(size):
    return max(4, next_power_of_2(size))

def block(n, dtype):
    if dtype != "float32":
        return 4
    return min(LARGEST, rounded(n))

"""
SHARED = """
@triton.jit
def twice(i, *, source, length):
    return 2 * load(source[i], mask=i < length)

@triton.jit
def add_into(*, source, result, length, BLOCK, first=0):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    i_ok = i < length
    store(result[i], twice(i) + (0 if first else load(result[i])))

def add_all(a, b, *, y, n, BLOCK):
    add_into[cdiv(n, BLOCK)](source=a, result=y, length=n, first=1)
    add_into[cdiv(n, BLOCK)](source=b, result=y, length=n)
"""
TEMPLATE = """
{% include "adding.py.jinja" %}
def launch():
    add_all(x, w)
"""


def project(folder, heuristic=HEURISTIC):
    own = Own(folder, DECLARATIONS, TEMPLATE, "", "[[own]]\nn = 5")
    path = own.family / "family.py"
    path.write_text(path.read_text().replace("FAMILY =", heuristic + "FAMILY ="))
    (folder / "templates/_shared/kernels").mkdir(parents=True)
    (folder / "templates/_shared/kernels/adding.py.jinja").write_text(SHARED)
    return own


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return project(tmp_path_factory.mktemp("sharing"))


@pytest.mark.parametrize("n", [5, 3, 40])
def test_a_shared_kernel_works_on_the_operands_that_it_is_given(own, n):
    x, w = torch.arange(2.0 * n, device=DEVICE)[::2], torch.ones(n, device=DEVICE)
    assert own.ops().own(x, w).tolist() == (2 * x + 2).tolist()


@pytest.mark.host
def test_a_heuristic_is_evaluated_where_its_inputs_are_fixed(own):
    files = own.generated()
    assert b"BLOCK=8" in files["own/n5.py"]
    assert b"next_power_of_2" not in files["own/n5.py"]
    assert b"min(16, max(4, next_power_of_2(n)))" in files["own/generic.py"]


@pytest.mark.host
@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("block(n, dtype)", "block(n, dtype, m)", "'m' is not declared"),
        ("LARGEST, rounded", "LARGER, rounded", "'LARGER' is neither a parameter"),
        ("LARGEST, rounded", "Family.x, rounded", "a heuristic cannot use Family"),
        ("return 4", "raise ValueError", "cannot hold this kind of statement"),
    ],
)
def test_a_mistake_in_a_heuristic_is_shown_with_its_line(tmp_path, old, new, cause):
    heuristic = HEURISTIC.replace(old, new).replace('!= "float32"', '== "float32"')
    own = project(tmp_path, heuristic)
    lines = (own.family / "family.py").read_text().splitlines()
    number = next(i for i, it in enumerate(lines, 1) if new in it)
    message = own.refusal()
    assert f"family.py:{number}: " in message and cause in message


@pytest.mark.host
def test_a_heuristic_is_a_plain_function_to_its_tests():
    fused = runpy.run_path(str(BUILT_IN / "sketched_linear/family.py"))["one_pass"]
    layer = dict(narrow=True, few=False, inputs=4096, outputs=4096, wave=128 * 132)
    assert fused(rows=16384, **layer) and not fused(rows=20000, **layer)
