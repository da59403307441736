"""Mistakes in a family that `gen` refuses or warns of, with their file and line."""

import pytest
from own_family import Own

pytestmark = pytest.mark.host

DECLARATIONS = """
Size("n", ""), Input("x", "n"), State("s", "n"), Output("y", "n"),
"""
TEMPLATE = """
@triton.jit
def put(to, i):
    tl.store(to + i, 1.0)  # put

@triton.jit
def sealed(*, n):
    return {sealed}  # sealed

@triton.jit
def kernel():
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    i_ok = inside(i, n, 8)
    store(y[i], load(x[i]) + sealed())
    {kernel}  # kernel

def launch():
    kernel[cdiv(n, 8)]({launch})  # launch
"""


def project(folder, declarations="", entries="", **parts):
    text = TEMPLATE.format(**{"sealed": "n", "kernel": "pass", "launch": ""} | parts)
    return Own(folder, DECLARATIONS + declarations, text, "", entries)


def place(path, text):
    lines = path.read_text().splitlines()
    return f"{path}:{next(i for i, it in enumerate(lines, 1) if text in it)}: "


@pytest.mark.parametrize(
    "part, text, line, cause",
    [
        ("launch", "num_wraps=8", "launch", "did you mean 'num_warps'"),
        ("launch", "n", "launch", "by keyword"),
        ("kernel", "store(x[i], 0)", "kernel", "x is an Input"),
        ("kernel", "tl.store(x + 1, 0)", "kernel", "x is an Input"),
        ("kernel", "tl.atomic_add(x[0], 1)", "kernel", "x is an Input"),
        ("kernel", "tl.store((x if n > 3 else s) + i, 0)", "kernel", "x is an Input"),
        ("kernel", "put(x, i)", "put", "x is an Input"),
        ("launch", "y=x", "store(y", "x is an Input"),
        ("kernel", "n = 3", "kernel", "assigns to the outer name n"),
        ("kernel", "store(y[0, 0], 1)", "kernel", "y has 1 dimensions"),
        ("kernel", "store(y[tl.atomic_add(s[0], 1)], 1)", "kernel", "has an effect"),
        ("sealed", "load(x[0])", "sealed", "'x' is not a tensor"),
        ("sealed", "processors", "sealed", "'processors' is undefined"),
    ],
)
def test_a_mistake_in_a_template(tmp_path, part, text, line, cause):
    own = project(tmp_path, **{part: text})
    message = own.refusal()
    marker = line if "(" in line else f"# {line}"
    assert place(own.family / "kernels.py.jinja", marker) in message
    assert cause in message


def test_a_state_may_be_stored_to(tmp_path):
    files = project(tmp_path, kernel="store(s[i], 0)").generated()
    assert b"tl.store(s + " in files["own/generic.py"]


@pytest.mark.parametrize(
    "declaration",
    ['Rule("nn > 0", "")', 'Knob("B", "min(nn, 8)")', 'Derived("big", "nn > 8")'],
)
def test_an_undeclared_name_in_a_declaration(tmp_path, declaration):
    own = project(tmp_path, declaration)
    message = own.refusal()
    assert place(own.family / "family.py", declaration) in message
    assert "'nn' is not declared" in message


@pytest.mark.parametrize(
    "lines, entry, warns",
    [
        ("j = i + 0; store(s[j], 0)", "", True),
        ("store(s[tl.arange(0, 8)], 0)", "", True),
        ("store(s[tl.arange(0, 8)], 0, mask=i_ok)", "", False),
        ("j = i + 0; j_ok = True; store(s[j], 0)", "", False),
        ("store(s[tl.arange(0, 1)], 0, mask=n > 0)", "[[own]]\nn = 8", False),
    ],
)
def test_an_index_without_its_mask_gets_a_warning(tmp_path, lines, entry, warns):
    own = project(tmp_path, entries=entry, kernel=lines)
    outcome = own.gen()
    assert outcome.status == 0
    where = place(own.family / "kernels.py.jinja", "# kernel")
    assert outcome.err.count(where) == outcome.err.count("has no `_ok` mask") == warns
