"""The partial evaluator, on expressions and statements small enough to read."""

import ast
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernfit.specialize import syntax
from kernfit.specialize.flow import fold_block
from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import TemplateFault, expression, literal
from kernfit.specialize.prune import prune
from kernfit.specialize.scope import Kind, Scope, TensorRef
from kernfit.templates._shared.assumptions import AtMost, MultipleOf

pytestmark = pytest.mark.host

FIXED = {"ZERO": 0, "ONE": 1, "K": 64, "ON": True, "OFF": False}


def scope(index_bits=32):
    """`i` and `j` are tiles, of which `i` has a mask. `w` is broadcast along its rows."""

    def tensor(name, *strides):
        sizes = expression("n"), literal(64)
        return TensorRef(name, sizes, tuple(map(literal, strides)), literal("float32"))

    return Scope(
        bound={name: literal(it) for name, it in FIXED.items()},
        tensors={"x": tensor("x", 64, 1), "w": tensor("w", 0, 1)},
        limits={"even": MultipleOf(16), "few": AtMost(8)},
        index_bits=index_bits,
        kinds=dict.fromkeys(["i", "i_ok", "j"], Kind(True)),
        in_kernel=True,
    )


@pytest.mark.parametrize(
    "written, folded",
    [
        ("a * ONE + b * ZERO", "a"),
        ("2 * a * K * b", "a * b * 128"),
        ("a * K // 16", "a * 4"),
        ("a * K // 48", "a * 64 // 48"),
        ("a // 2 * 2", "a // 2 * 2"),
        ("ZERO - a", "-a"),
        ("i * ZERO", "tl.zeros_like(i)"),
        ("a * 0.0", "a * 0.0"),
        ("even % 8", "0"),
        ("even % 32", "even % 32"),
        ("cdiv(K, 48)", "2"),
        ("cdiv(even, 16)", "even // 16"),
        ("cdiv(a, 16)", "tl.cdiv(a, 16)"),
        ("few <= 8", "True"),
        ("few > 8", "False"),
        ("few < 8", "few < 8"),
        ("few > 0", "few > 0"),
        ("a if ON else b", "a"),
        ("a if b else a", "a"),
        ("ON and a > 1", "a > 1"),
        ("a > 1 and OFF", "False"),
        ("OFF and 1 // ZERO", "False"),
        ("i_ok & ON", "i_ok"),
        ("known(a > 1)", "False"),
        ("known(K > 1)", "True"),
        ("inside(j, K, 16)", "True"),
        ("inside(j, K, 128)", "j < 64"),
        ("inside(j, even, 16)", "True"),
        ("inside(j, even, 32)", "j < even"),
        ("unravel(a, n, ONE, K)", "(a // 64, 0, a % 64)"),
        ("tl.where(ON, i, 0)", "i"),
        ("tl.load(a, mask=ON, other=0)", "tl.load(a)"),
        ("load(x[a, j])", "tl.load(x + a * 64 + j)"),
        ("load(x[a, j]).to(float32)", "tl.load(x + a * 64 + j)"),
        ("load(x[i, 0])", "tl.load(x + i * 64, mask=i_ok, other=0)"),
        ("load(w[j, 0])", "tl.load(w + tl.zeros_like(j))"),
        ("load(w[i, 0], shrink=True)", "tl.load(w)"),
        ("store(x[i, 1], a)", "tl.store(x + 1 + i * 64, a, mask=i_ok)"),
    ],
)
def test_expressions(written, folded):
    node = expression(written)
    assert ast.unparse(fold(node, scope())) == folded
    assert ast.dump(node) == ast.dump(expression(written))


def test_an_index_is_widened_before_it_is_multiplied():
    pointer = fold(expression("x[a, j]"), scope(index_bits=64))
    assert ast.unparse(pointer) == "x + tl.cast(a, tl.int64) * 64 + j"


def test_a_wrong_number_of_indices_is_a_fault():
    with pytest.raises(TemplateFault, match="x has 2 dimensions"):
        fold(expression("load(x[a])"), scope())


def specialized(source):
    body = prune(fold_block(syntax.parse(source), scope()), set())
    return ast.unparse(ast.fix_missing_locations(ast.Module(syntax.code(body), [])))


@pytest.mark.parametrize(
    "written, folded",
    [
        ("c = K * 2\nf(c)", "f(128)"),
        ("c = a * b\nf(a)", "f(a)"),
        ("if OFF: f(a)\nelif ON: f(b)\nelse: f(0)", "f(b)"),
        ("if ON: return a\nf(b)", "return a"),
        ("if a: c = 1\nelse: c = 1\nf(c)", "f(1)"),
        ("c = 1\nif a: c = 2\nf(c)", "c = 1\nif a:\n    c = 2\nf(c)"),
        ("for t in range(ZERO): f(t)", ""),
        ("for t in range(0, K, 64): f(t + a)", "f(a)"),
        (
            "c = 0\nfor t in range(a): c += t\nf(c)",
            "c = 0\nfor t in range(a):\n    c += t\nf(c)",
        ),
        ("c = a\na = a + 1\nf(c, a)", "c = a\na = a + 1\nf(c, a)"),
        ("a, b = b, a\nf(a, b)", "a, b = (b, a)\nf(a, b)"),
        ("x = x[a, :]\nf(load(x[j]))", "x = x + a * 64\nf(tl.load(x + j))"),
    ],
)
def test_statements(written, folded):
    assert specialized(written) == folded


seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)
numbers = st.recursive(
    st.sampled_from(["a", "b", "even", "few", "ZERO", "ONE", "K", "3"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds(
            "({} {} {})".format,
            inner,
            st.sampled_from(["//", "%"]),
            st.sampled_from(["ONE", "K", "3", "8"]),
        ),
        st.builds(
            "({} if {} {} {} else {})".format,
            inner,
            inner,
            st.sampled_from(["<", "<=", "==", ">"]),
            inner,
            inner,
        ),
    ),
    max_leaves=6,
)
variables = st.sampled_from("ab")
simple = st.one_of(
    st.builds("{} {} {}".format, variables, st.sampled_from(["=", "+="]), numbers),
    st.builds("f({})".format, numbers),
)
statements = simple | st.builds(
    "{}\n    {}\n    {}".format,
    st.sampled_from(
        ["if a > 2:", "if OFF:", "if ON:", "for t in range(few):", "for t in range(1):"]
    ),
    simple,
    simple,
)


def outputs(source):
    printed = []
    program = compile(source, "program", "exec")
    for a, b, even, few in itertools.product((0, 5), (1, 70), (16, 48), (0, 3)):
        values = {"a": a, "b": b, "even": even, "few": few, "f": printed.append}
        exec(program, FIXED | values)
    return printed


@seeded
@given(st.lists(statements, min_size=1, max_size=4))
def test_specializing_keeps_what_a_program_computes(lines):
    source = "\n".join([*lines, "f(a)"])
    assert outputs(specialized(source)) == outputs(source)
