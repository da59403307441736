"""What a package has once: kernels for both widths and for a kin, and only what is read."""

import re

import pytest
import torch
from conftest import DEVICE
from generating import Project
from own_family import Own

from kernfit.harness.loading import load_package

FAMILY = """from kernfit.spec import *

FAMILY = Family(
    "a test",
    [Size("rows", ""), Size("n", ""), Input("x", "rows n", "float32"), Output("y", "rows n", "float32"), {}],
    {{"float32": 1e-5}},
    kin="pair",
)
"""
SHARED = """
@triton.jit
def flipped(value, *, FLIPS=False):
    return -value if FLIPS else value

@triton.jit
def each_row():
    row, i = tl.program_id(0), tl.arange(0, 8)
    i_ok = i < n
    value = flipped(adjusted(load(source[row, i]), i, i_ok))
    if DOUBLES:
        value *= 2
    store(y[row, i], value + shift)
"""
PLAIN = """{% include "rows.py.jinja" %}
@triton.jit
def adjusted(value, i, i_ok):
    return value

def launch():
    DOUBLES, shift = True, 1
    each_row[rows](source=x)
"""
WEIGHED = """{% include "rows.py.jinja" %}
@triton.jit
def adjusted(value, i, i_ok):
    return value * load(w[i])

@triton.jit
def negate():
    row, i = tl.program_id(0), tl.arange(0, 8)
    i_ok = i < n
    store(source[row, i], -load(x[row, i]))

def launch():
    DOUBLES, shift, source = False, n, scratch(rows, n)
    negate[rows]()
    each_row[rows](FLIPS=True)
"""


def kin(folder, families):
    project = Project(folder, f"families = {families}\n")
    sources = {
        "_shared/kernels/rows.py.jinja": SHARED,
        "plain/family.py": FAMILY.format(""),
        "plain/kernels.py.jinja": PLAIN,
        "weighed/family.py": FAMILY.format('Input("w", "n", "float32")'),
        "weighed/kernels.py.jinja": WEIGHED,
    }
    for name, text in sources.items():
        (folder / "templates" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "templates" / name).write_text(text)
    return project


def test_a_kin_has_one_kernel_that_does_what_each_template_says(tmp_path):
    project = kin(tmp_path, ["plain", "weighed"])
    assert b"".join(project.generated().values()).count(b"def each_row(") == 1
    ops = load_package(project.out).module("ops")
    x = torch.arange(15.0, device=DEVICE).view(5, 3).T
    w = torch.arange(10.0, device=DEVICE)[::2]
    assert ops.plain(x).tolist() == (2 * x + 1).tolist()
    assert ops.weighed(x, w).tolist() == (5 + x * w).tolist()


@pytest.mark.host
def test_a_family_without_its_kin_has_nothing_of_theirs(tmp_path):
    text = kin(tmp_path, ["plain"]).generated()["plain/generic.py"].decode()
    assert "value *= 2" in text and not re.search("DOUBLES|FOR_|w_stride", text)


@pytest.mark.host
def test_a_kin_must_agree_on_a_functions_parameters(tmp_path):
    project = kin(tmp_path, ["plain", "weighed"])
    template = tmp_path / "templates/plain/kernels.py.jinja"
    template.write_text(PLAIN.replace("value", "tile"))
    assert "families of one kin give adjusted other parameters" in project.refusal()


DECLARATIONS = """
Size("rows", ""), Size("n", ""), Flag("biased", ""),
Input("x", "rows n"), Input("bias", "n", "dtype", "biased"), Output("y", "rows n"),
"""
TEMPLATE = '''
@triton.jit
def fetch(row, i, i_ok):
    """[n] of x, and the bias if `biased`."""
    value, addend = load(x[row, i]), 0.0
    if biased:
        addend = load(bias[i])
    return value, addend

@triton.jit
def combine(fetched):
    value, addend = fetched
    return value + addend if biased else value

@triton.jit
def copy():
    row, i = tl.program_id(0), tl.arange(0, 4)
    i_ok = i < n
    fetched = fetch(row, i, i_ok)
    store(y[row, i], combine(fetched))

def launch_copy(count):
    copy[count]()

def launch():
    launch_copy(rows)
'''
ENTRY = '[[own]]\nname = "cut"\nn = 4\nindex_bits = [32, 64]\n'


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return Own(tmp_path_factory.mktemp("widths"), DECLARATIONS, TEMPLATE, "", ENTRY)


@pytest.mark.parametrize("variant, bits", [("cut", 32), ("cut_index64", 64)])
def test_both_widths_run_one_kernel_with_their_own_dtype(own, variant, bits):
    files = own.generated()
    assert b"@triton.jit" not in files["own/cut_index64.py"]
    assert b"x + row.to(INDEX) * 4 + i" in files["own/cut.py"]
    assert f"launch_with(tl.int{bits}, ".encode() in files[f"own/{variant}.py"]
    ops, x = own.ops(), torch.arange(12.0, device=DEVICE).view(3, 4)
    with ops.force("own", variant):
        assert ops.own(x).tolist() == x.tolist()


@pytest.mark.host
def test_a_stand_in_that_nothing_reads_is_not_passed(own):
    files = own.generated()
    assert b"addend" not in files["own/cut.py"]
    assert b"return value, addend" in files["own/generic.py"]


@pytest.mark.host
def test_a_docstring_gives_the_value_of_what_is_folded_away(own):
    files = own.generated()
    assert b"[4] of x, and the bias if `biased` (here False)." in files["own/cut.py"]
    assert b"[n] of x, and the bias if `biased`." in files["own/generic.py"]


@pytest.mark.host
def test_a_function_that_launches_takes_only_its_own_arguments(own):
    assert b"\n    def launch_copy(count):\n" in own.generated()["own/generic.py"]


def test_a_launch_that_is_left_out_leaves_nothing(tmp_path):
    kernels = """
@triton.jit
def copy():
    i, i_ok = tl.arange(0, 8), True
    store(y[i], load(x[i]))

def launch_extra():
    if n > 8:
        copy[1]()

def launch():
    launch_extra()
    copy[1]()
"""
    declarations = 'DerivedSize("n", "8"), Input("x", "n"), Output("y", "n")'
    reference = "def reference(x):\n    return x\n"
    own = Own(tmp_path, declarations, kernels, reference)
    assert not re.search(rb"(?m)^ +None$", own.generated()["own/generic.py"])
