"""What is left of a line once a variant is fixed. test_soundness.py checks its meaning."""

import ast
import textwrap

import pytest
from own_family import Own

pytestmark = pytest.mark.host

DECLARATIONS = """
Size("rows", ""), Size("K", ""), Size("one", ""), Size("even", ""), Size("few", ""),
Flag("on", ""), Flag("off", ""),
Input("x", "rows K"), Input("w", "rows K"), Input("u", "one even few"), Output("y", "rows K")
"""
ENTRY = """[[own]]
K = 64
one = 1
even = "multiple of 16"
few = "at most 8"
on = true
strides.w.rows = 0
"""
# `a` is a scalar, and `i` and `j` are tiles, of which `i` has a mask.
KERNEL = """
@triton.jit(do_not_specialize=["rows", "few"])
def case{number}():
    a = tl.program_id(0) - 5
    i = a + tl.arange(0, 16)
    i_ok = i < rows
    j = tl.arange(0, 16)
    v = tl.load(x + j)
{lines}
"""
EXPRESSIONS = {
    "a * one + 0": "a",
    "K * 2 + one": "129",
    "a // 2 * 2": "a // 2 * 2",
    "(one - K) // 2": "-31",
    "K.to(int64) * 2**30": "68719476736",
    "v * 0": "v * 0",
    "v + 0": "v + 0",
    "v * 1": "v",
    "(v > 0) * 1": "(v > 0) * 1",
    "even % 8": "0",
    "even % 32": "even % 32",
    "known(6 % (j % 3 + 1) == 0)": "True",
    "known(6 % (j % 4 + 1) == 0)": "False",
    "cdiv(K, 48)": "2",
    "cdiv(even, 16)": "even // 16",
    "cdiv(a, 16)": "tl.cdiv(a, 16)",
    "few <= 8": "True",
    "few < 8": "few < 8",
    "a if on else rows": "a",
    "on and a > 1": "a > 1",
    "off and 1 // 0": "False",
    "i_ok & on": "i_ok",
    "known(a > 1)": "False",
    "known(K > 1)": "True",
    "tl.where(on, i, 0)": "i",
    "tl.where(on, 1.0, v)": "tl.where(True, 1.0, v)",
    "tl.load(x + j, mask=inside(j, K, 16), other=0)": "tl.load(x + j)",
    "tl.load(x + j, mask=inside(j, even, 16))": "tl.load(x + j)",
    "tl.load(x + j, mask=i_ok & (j < K))": "tl.load(x + j, mask=i_ok)",
    "load(x[a, j]).to(float32)": "tl.load(x + a * 64 + j)",
    "load(x[i, 0])": "tl.load(x + i * 64, mask=i_ok, other=0)",
    "load(x[j % one, j])": "tl.load(x + j)",
    "load(w[i, 0])": "tl.load(w + tl.zeros_like(i), mask=i_ok, other=0)",
    "load(w[i, 0], shrink=True)": "tl.load(w)",
    "unravel(j, one, K, one)[0]": "j // 64",
    "unravel(i, one, K, one, masked=True)[1]": "i",
}
STATEMENTS = {
    "c = K * 2\nshow(c)": "show(128)",
    "c = a * rows\nshow(a)": "show(a)",
    "if off: show(a)\nelif on: show(rows)\nelse: show(0)": "show(rows)",
    "if on:\n show(a)\n return\nshow(rows)": "show(a)\nreturn",
    "if a: c = 1\nelse: c = 1\nshow(c)": "show(1)",
    "c = 1\nif a: c = 2\nshow(c)": "c = 1\nif a:\n    c = 2\nshow(c)",
    "for t in range(one - 1): show(t)\nshow(a)": "show(a)",
    "for t in range(0, K, 64): show(t + a)": "show(a)",
    "c = a\na = a + 1\nshow(c + a)": "c = a\na = a + 1\nshow(c + a)",
    "x = x[a, :]\nshow(load(x[j]))": "x = x + a * 64\nshow(tl.load(x + j))",
    "for n in tl.static_range(2): show(load(x[a, K - 9 + n]))": (
        "for n in tl.static_range(2):\n    show(tl.load(x + a * 64 + (55 + n)))"
    ),
    "c = tl.inline_asm_elementwise('', '=r,r', [a], int32, False, 1)\nshow(c.to(int32) % one)": (
        "tl.inline_asm_elementwise('', '=r,r', [a], tl.int32, False, 1)\nshow(0)"
    ),
    "c = tl.atomic_add(y + a, 1.0)": "tl.atomic_add(y + a, 1.0)",
}
CASES = {f"show({it})": f"show({to})" for it, to in EXPRESSIONS.items()} | STATEMENTS


def printing(lines):
    return lines.replace("show(", "tl.device_print('', ")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    text = "".join(
        KERNEL.format(number=number, lines=textwrap.indent(printing(lines), "    "))
        for number, lines in enumerate(CASES)
    )
    text += "def launch():\n" + "".join(
        f"    case{number}[rows]()\n" for number in range(len(CASES))
    )
    project = Own(tmp_path_factory.mktemp("folding"), DECLARATIONS, text, "", ENTRY)
    files = project.generated()
    (module,) = (it for path, it in files.items() if path.startswith("own/k64"))
    functions = [it for it in ast.parse(module).body if isinstance(it, ast.FunctionDef)]
    return {it.name: "\n".join(map(ast.unparse, it.body)) for it in functions}


@pytest.mark.parametrize("written", CASES)
def test_a_line_is_cut_down(kernels, written):
    body = kernels[f"case{list(CASES).index(written)}"]
    expected = printing(CASES[written])
    assert body[-len(expected) :] == expected
