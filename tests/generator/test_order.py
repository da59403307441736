"""Names, dispatch order, and warnings of variants that can never win."""

import ast
import itertools

import pytest
from generating import ENTRY, ONLY, VARIANT, Project, parsed, replace_in, requested

from kernfit.config.reader import load_config
from kernfit.config.variants import shadowed
from kernfit.templates._shared.assumptions import broken

pytestmark = pytest.mark.host


def entries(*bodies):
    return ONLY + "".join(f"[[mul_sum]]\n{it}\n" for it in bodies)


def test_most_assumptions_come_first_and_then_the_configs_order(tmp_path):
    text = entries("cols = 8", 'dtype = "fp16"\ncols = 8', "terms = 2", "rows = 1")
    table = ast.parse(Project(tmp_path, text).generated()["mul_sum/table.py"])
    names = [it.args[0].value for it in table.body[-1].value.elts]
    assert names == ["fp16_cols8", "cols8", "terms2", "rows1", "generic"]


@pytest.mark.parametrize(
    "wide, narrow",
    [
        ('cols = "multiple of 16"', "cols = 64"),
        ('cols = "multiple of 16"', 'cols = "multiple of 64"'),
        ('cols = "at most 16"', 'cols = "at most 8"'),
        ('cols = "at most 16"', "cols = 16"),
        ('cols = "at most 16"', "cols = 1"),
        ('cols = 64\nlayout = "strided"', "cols = 64"),
        ("cols = 64", "cols = 64\nknobs.WARPS = 2"),
    ],
)
def test_a_variant_behind_a_wider_one_never_wins(wide, narrow):
    (warning,) = parsed(entries(wide, narrow)).warnings
    (winner,), (loser,) = requested(entries(wide)), requested(entries(narrow))
    assert f"entry 2: {loser.name} can never win, as {winner.name} takes" in warning


@pytest.mark.parametrize(
    "first, second",
    [
        ("cols = 64", 'cols = "multiple of 16"'),
        ('cols = "multiple of 16"', "cols = 24"),
        ('cols = "multiple of 16"', 'cols = "multiple of 24"'),
        ('cols = "at most 8"', 'cols = "at most 16"'),
        ('cols = "at most 64"', 'cols = "multiple of 16"'),
        ("cols = 1", 'cols = "at most 16"'),
        ("cols = 64", "rows = 64"),
        ("cols = 64", "cols = 64\nterms = 2"),
        ("cols = 64", "cols = 64\nindex_bits = 64"),
        ("cols = 64", 'cols = 64\nalign = "any"'),
        ("cols = 64", 'cols = 64\nlayout = "strided"'),
        ('cols = 60\nlayout = "strided"', "cols = 60"),
        ("cols = 64\ndispatch = false", "cols = 64\nknobs.WARPS = 2"),
        ("cols = 64", "cols = 64\nknobs.WARPS = 2\ndispatch = false"),
    ],
)
def test_a_variant_that_keeps_some_calls_is_not_warned_of(first, second):
    assert parsed(entries(first, second)).warnings == []


def calls():
    """The facts of many small calls, with rows that are padded or not."""
    sizes = (1, 2, 4, 8, 16, 24, 40)
    for rows, cols, gap in itertools.product(sizes, sizes, (0, 1, 8)):
        facts = {"rows": rows, "cols": cols}
        if rows > 1:
            facts["x0_stride_rows"] = cols + gap
        if cols > 1:
            facts["x0_stride_cols"] = 1
        yield facts


def test_no_call_reaches_a_variant_that_is_warned_of():
    sizes = ["1", "8", '"at most 8"', '"multiple of 8"', '"dynamic"']
    variants = requested(
        entries(
            *(
                f'rows = {rows}\ncols = {cols}\nlayout.x0 = "{layout}"'
                for rows, cols in itertools.product(sizes, sizes)
                for layout in ("contiguous", "strided")
            )
        )
    )
    warned = 0
    for pair in itertools.permutations(variants, 2):
        for loser, winner in shadowed(pair):
            warned += 1
            for facts in calls():
                assert broken(loser.assumptions, facts) or not broken(
                    winner.assumptions, facts
                ), (loser.name, winner.name, facts)
    assert warned > 20


def test_sizes_beyond_32_bits_never_win():
    huge = "rows = 65536\ncols = 65536"
    (warning,) = parsed(entries(huge)).warnings
    assert "can never win, as its offsets need index_bits = 64" in warning
    assert parsed(entries(f"{huge}\nindex_bits = 64")).warnings == []


def test_gen_warns_and_goes_on(tmp_path):
    status, out, err = Project(tmp_path, ONLY + ENTRY + ENTRY).gen()
    assert status == 0 and "3 variants" in out
    assert (
        err.startswith("warning: ") and f"entry 2: {VARIANT} is requested again" in err
    )


def test_names_spell_the_request():
    text = entries(
        'dtype = "bf16"\nx1_dtype = "fp32"\nrows = "at most 4"\ncols = "multiple of 8"\n'
        'layout.x1 = "per_row"\nalign = "any"\nindex_bits = 64\nknobs.WARPS = 2',
        "",
    )
    assert {it.name for it in requested(text)} == {
        "bf16_x1_fp32_rows_max4_cols_x8_x1_per_row_unaligned_index64_warps2",
        "with_defaults",
    }


def test_requests_that_a_familys_words_spell_alike_get_two_names(tmp_path):
    project = Project(tmp_path, entries('dtype = "bf16"', 'x1_dtype = "bf16"'))
    replace_in(project.own_family() / "family.py", ', default="dtype"', "")
    a, b, *_ = load_config(project.config).select()
    assert a.name != b.name
    assert {f"mul_sum/{it.name}.py" for it in (a, b)} <= project.generated().keys()
