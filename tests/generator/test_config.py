"""The config as people type it, right and wrong."""

import itertools

import pytest
from generating import (
    ENTRY,
    ONLY,
    VARIANT,
    Project,
    contents,
    kernfit,
    parsed,
    requested,
)

from kernfit.config.entries import Entry
from kernfit.errors import UserError
from kernfit.templates._shared.assumptions import AtMost, MultipleOf, Product

pytestmark = pytest.mark.host

CLEAN = ONLY + ENTRY
SPELLINGS = {
    "bom": b"\xef\xbb\xbf" + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "comments": CLEAN.replace("\n", "  # größe\n\n\t"),
    **{
        it: CLEAN.replace("bf16", it)
        for it in ("bfloat16", "torch.bfloat16", "BF16", "tl.bfloat16", " bf16 ")
    },
    **{
        it: CLEAN.replace("256", it)
        for it in ('"256"', "256.0", "0x100", "[256, '256']")
    },
    "upper case": CLEAN.upper(),
    "hyphens": CLEAN.replace("mul_sum", "mul-sum"),
    "one table": CLEAN.replace("[[mul_sum]]", "[mul_sum]"),
    "no list": CLEAN.replace('["mul_sum"]', '"mul_sum"'),
    "key order": ONLY + "[[mul_sum]]\n" + "\n".join(ENTRY.split("\n")[:0:-1]),
    "defaults": CLEAN + 'batch = "any"\nlayout = "contiguous"\nindex_bits = "32"\n'
    'align = 16\nbackward = "no"\nstrides.x0.cols = 1\nx1_dtype = "bf16"',
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("clean")).generated()


@pytest.mark.usefixtures("copied_generics")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_output(tmp_path, clean, spelling):
    assert Project(tmp_path, SPELLINGS[spelling]).generated() == clean


@pytest.mark.parametrize(
    "line, fact, value",
    [
        ('cols = "a multiple of 16"', "cols", MultipleOf(16)),
        ('cols = "At most 16"', "cols", AtMost(16)),
        ('dtype = "half"', "x1_dtype", "float16"),
        ('strides.x0.rows = "cols * 3"', "x0_stride_rows", Product(3, ("cols",))),
        ('strides.x0.rows = "3*cols"', "x0_stride_terms", Product(3, ("cols", "rows"))),
        ('cols = 8\nstrides.x0.rows = "3 * cols"', "x0_stride_rows", 24),
        ('strides.x0.batch = "broadcast"', "x0_stride_batch", 0),
        ('layout.x1 = "per_row"', "x1_stride_cols", 0),
        ('layout.x1 = "per_row"', "x1_stride_rows", 1),
        ('layout = "strided"', "x0_stride_rows", MultipleOf(8)),
        ('layout = "dynamic"', "x0_stride_cols", None),
        ('align.x0 = "any"', "x0_aligned", None),
        ('align.x0 = "any"', "x1_aligned", True),
        ("index_bits = 64", "index_bits", None),
    ],
)
def test_what_a_value_assumes(line, fact, value):
    (variant,) = requested(f"[[mul_sum]]\n{line}")
    assert variant.assumptions.get(fact) == value


@pytest.mark.parametrize(
    "line, cause",
    [
        ("colz = 4", "unknown key 'colz'; did you mean 'cols'?"),
        ('dtype = "bf17"', "dtype: 'bf17' is not valid; did you mean 'bf16'?"),
        ('dtype = "bflaot16"', "did you mean 'bfloat16'?"),
        ('cols = "dinamic"', "not a whole number; did you mean 'dynamic'?"),
        ("cols = 1.5", "cols: 1.5 is not a whole number"),
        ("cols = true", "cols: True is not a whole number"),
        ("cols = nan", "cols: nan is not a whole number"),
        ('cols = "1,024"', "cols: '1,024' is not a whole number"),
        ("cols = 0", "cols: 0 is out of range"),
        ("cols = -4", "cols: -4 is out of range"),
        ('cols = "multiple of 0"', "cols: 0 is out of range"),
        ("cols = []", "cols is []; expected a value or a list"),
        ("cols = [[1]]", "cols is [[1]]; expected a value or a list"),
        ("cols = 4\nCOLS = 4", "cols is set twice"),
        ('layout.x2 = "per_row"', "'x2'; did you mean 'x"),
        ('layout = "perrow"', "did you mean 'per_row'?"),
        ("strides.x0.col = 1", "did you mean 'cols'?"),
        ('strides.x0.rows = "2 * colz"', "did you mean 'cols'?"),
        ("strides.x0.rows = -1", "-1 is out of range"),
        ("strides = 1", "strides is a table"),
        ("align = 8", "align: 8 is not valid"),
        ("index_bits = 16", "index_bits: 16 is not valid"),
        ("knobs.WARP = 4", "did you mean 'WARPS'?"),
        ("knobs.WARPS = 3", "knobs.WARPS: 3 is not valid"),
        ('knobs.WARPS = "yes"', "knobs.WARPS: 'yes' is not valid"),
        ("backward_knobs.WARPS = 2", "backward_knobs needs backward = true"),
        ('backward = "ture"', "did you mean 'true'?"),
        ("sample = 3", "expected a table of sizes"),
        ("sample.bach = 3", "did you mean 'batch'?"),
        ('targets = ["sm_90"]', "move it above the first table"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, line, cause):
    project = Project(tmp_path, f"{CLEAN}\n[[mul_sum]]\n{line}\n")
    message = project.refusal()
    assert f"{project.config}:8: [[mul_sum]] entry 2: " in message
    assert cause in message
    assert not project.out.exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("[[mulsum]]", "did you mean 'mul_sum'?"),
        ('target = "sm_90"', "did you mean 'targets'?"),
        ('targets = ["sm_900"]', "did you mean 'sm_90'?"),
        ('families = ["solve_trill"]', "did you mean 'solve_tril'?"),
        ("targets = []", "the list is empty"),
        (ONLY + "[[solve_tril]]", "`families` leaves solve_tril out"),
        ("format = 2", "format is 2; this kernfit reads format 1"),
        ("mul_sum = 3", "expected [[mul_sum]] tables"),
        ("[[mul_sum]]\ndtype = bf16", ":2: not valid TOML"),
        ("[[mul_sum]]\ndtype = “bf16”", "straight quotes"),
        ("[[mul_sum]]\ncols =\xa04", "replace the no-break space"),
        ("[[mul_sum]]\ncols = [1,", "not valid TOML"),
        ("[[mul_sum]]\ncols = 0x" + "f" * 5000, "not valid TOML"),
        ("a = " + "[" * 5000, "nested deeper than the limit"),
        (b"\n# caf\xe9\n", ":2: not UTF-8"),
        (
            "[[linear_attention]]\nK = 1024",
            "K: 1024 is too large; expected at most 512",
        ),
        ('[[linear_attention]]\nmask = "block"', "no call can match: chunk_size is"),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_wrong_file_is_named(tmp_path, text, cause):
    project = Project(tmp_path, text)
    message = project.refusal()
    assert str(project.config) in message and cause in message


def test_a_missing_config_is_named(tmp_path):
    for path, cause in (
        (tmp_path / "no.toml", "kernfit init"),
        (tmp_path, "directory"),
    ):
        status, _, err = kernfit("list", "--config", path)
        assert status == 2 and str(path) in err and cause in err


CODE = ['1"""\nopen("ran", "w")\n"""', "open('ran', 'w')", "{{ 7 * 7 }}", "../../x"]


@pytest.mark.parametrize("text", CODE)
@pytest.mark.parametrize(
    "key",
    "dtype cols layout strides.x0.rows align knobs.WARPS sample.batch dispatch".split(),
)
def test_text_never_becomes_code(tmp_path, monkeypatch, key, text):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path, f"{ONLY}[[mul_sum]]\n{key} = '''{text}'''")
    assert repr(text) in project.refusal()
    assert list(contents(tmp_path)) == ["kernels.toml"]


def test_the_configs_name_and_comments_stay_out_of_the_output(tmp_path, clean):
    folder = tmp_path / '[red] {{ 1 }} """ *'
    assert Project(folder, CLEAN + '# """ {{ 1 }}').generated() == clean


@pytest.mark.parametrize(
    "out", ["../x", "a/../../x", "..\\x", ".", "", "~/x", "link/x", "{outside}"]
)
def test_out_stays_below_the_config(tmp_path, out):
    out = out.format(outside=tmp_path / "outside")
    project = Project(tmp_path / "project", f"out = '{out}'\n{CLEAN}")
    (project.folder / "link").symlink_to(tmp_path)
    assert "expected a folder below the config's own" in project.refusal()
    assert list(tmp_path.iterdir()) == [project.folder]


def test_out_is_relative_to_the_config(tmp_path, clean):
    assert Project(tmp_path, f"out = 'model\\kernels'\n{CLEAN}").gen().status == 0
    assert contents(tmp_path / "model" / "kernels") == clean


def test_too_many_variants_are_refused_before_expanding(monkeypatch):
    expanded = []
    monkeypatch.setattr(Entry, "variants", lambda it: expanded.append(it.count) or [])
    hundred = list(range(1, 101))
    full = f"[[mul_sum]]\nrows = {hundred}\ncols = {hundred}\n"
    with pytest.raises(UserError, match=r"10,001 variants .* 10,000.* entry 2"):
        parsed(ENTRY + full)
    with pytest.raises(UserError, match="100,000,000 variants"):
        parsed(f"{full}terms = {hundred}\nbatch = {hundred}")
    assert expanded == []
    parsed(full)
    assert expanded == [10_000]


def test_lists_multiply_out():
    variants = requested('[[mul_sum]]\ndtype = ["fp16", "bf16"]\ncols = [8, 16, 24]')
    found = [(it.assumptions["dtype"], it.assumptions["cols"]) for it in variants]
    assert found == list(itertools.product(["float16", "bfloat16"], [8, 16, 24]))


def test_an_empty_config_has_every_generic_variant():
    config = parsed("")
    assert [it.label for it in config.select()] == [
        f"{it.name}/generic" for it in config.sources
    ]


def test_list_shows_variants_and_axes(tmp_path):
    project = Project(tmp_path)
    rows = kernfit("list", "--config", project.config).out.splitlines()[1:]
    assert [it.split()[:2] for it in rows] == [
        ["mul_sum", VARIANT],
        ["mul_sum", "generic"],
        ["mul_sum_backward", "generic"],
    ]
    rows = kernfit("list", "--axes", "mul_sum").out.splitlines()[3:]
    keys = {it.split()[0] for it in rows}
    assert {"dtype", "cols", "layout.x1", "index_bits", "knobs.BLOCK"} <= keys
    status, _, err = kernfit("list", "--axes", "mulsum")
    assert status == 2 and "did you mean 'mul_sum'?" in err
