"""Generated source is repeatable, tidy, standalone and specialized."""

import ast
import os
import re
import sys

import black
import pytest
from conftest import DEVICE, ROOT
from generating import ENTRY, ONLY, Project, contents, python, requested

from kernfit.config.reader import load_config
from kernfit.emit import package
from kernfit.emit.render import render_variant

host = pytest.mark.host
CONFIG = load_config(ROOT / "kernels.toml")
FAMILIES = [it.name for it in CONFIG.sources if not it.is_backward]

# Requests unlike the committed ones, with long lines and things left open.
UNUSUAL = """
families = ["mul_sum", "diag_ssm", "linear_attention", "solve_tril", "sketched_linear"]

[[mul_sum]]
layout = "dynamic"
index_bits = 64
align = "any"
backward = true

[[diag_ssm]]
N = "at most 40"
skip = "dynamic"
layout = "strided"

[[linear_attention]]
dtype = "fp16"
H = 1
K = 96
V = "multiple of 32"
strides.q.T = "3 * H * K"
packed = "dynamic"

[[solve_tril]]
T = 1
layout = "head_first"

[[sketched_linear]]
terms = 1
rank = 5
has_bias = false
"""


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("unusual"), UNUSUAL)
    project.generated()
    return project.out


@host
def test_output_depends_on_no_hash_seed_folder_or_locale(tmp_path, unusual):
    """And making it imports neither torch nor Triton."""
    Project(tmp_path, UNUSUAL)
    script = (
        "import sys; sys.modules.update(torch=None, triton=None, numpy=None);"
        "from kernfit.cli import main; main()"
    )
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment = os.environ | plain | {"PYTHONHASHSEED": "7"}
    python("-c", script, "gen", "--out", "a/b", cwd=tmp_path, env=environment)
    assert contents(tmp_path / "a/b") == contents(unusual)


@host
def test_output_does_not_depend_on_the_number_of_cores(tmp_path, monkeypatch):
    text = ONLY + ENTRY.replace("256", str(list(range(200, 224))))
    outputs = []
    for cores in (1, 2):
        monkeypatch.setattr(package, "cores", lambda cores=cores: cores)
        outputs.append(Project(tmp_path / str(cores), text).generated())
    assert outputs[0] == outputs[1]


@host
def test_black_leaves_the_output_alone(unusual):
    mode = black.Mode({black.TargetVersion.PY311})
    for name, data in contents(unusual).items():
        if name.endswith(".py"):
            assert black.format_str(data.decode(), mode=mode) == data.decode(), name


@host
def test_output_is_clean_for_ruff(unusual):
    pytest.importorskip("ruff")
    options = ["--no-cache", "--config", ROOT / "pyproject.toml"]
    assert "All checks passed" in python("-m", "ruff", "check", *options, unusual)


@host
def test_output_imports_only_torch_triton_and_itself():
    # numpy comes with Triton's interpreter, and only what mends that may use it.
    for path in (ROOT / "generated").rglob("*.py"):
        allowed = {*sys.stdlib_module_names, "torch", "triton"}
        allowed |= {"numpy"} if path.parent.name == "interpreter" else set()
        if path.parent.name == "_models" and path.stem in (
            "attention",
            "backbones",
            "cache_layers",
            "probe",
        ):
            allowed.add("transformers")  # these are imported only for its models
        depth = len(path.relative_to(ROOT / "generated").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names):
                    assert {it.name.split(".")[0] for it in names} <= allowed, path
                case ast.ImportFrom(module, level=0):
                    assert module.split(".")[0] in allowed, path
                case ast.ImportFrom(level=level):
                    assert level <= depth, path


def test_a_package_works_alone_under_any_name_and_at_any_depth(tmp_path):
    project = Project(tmp_path)
    for out in ("fast", "model/layers/triton"):
        assert project.gen("--out", tmp_path / out).status == 0
    script = f"""
import sys
sys.modules.update(kernfit=None, black=None, typer=None, tomlkit=None)
import torch
from fast import ops as first
from model.layers.triton import compat, nn, ops as second

x = torch.arange(512, device="{DEVICE}").remainder(7).bfloat16().view(1, 2, 256)
for ops in (first, second):
    print(ops.explain("mul_sum", x, x).specialized, ops.mul_sum(x, x).equal((x * x).sum(1)))
"""
    assert python("-c", script, cwd=tmp_path).split() == ["True"] * 4


@host
def test_the_generator_names_no_family():
    names = re.compile("|".join(it.replace("_", ".?") for it in FAMILIES), re.I)
    assert len(FAMILIES) >= 5
    for name, data in contents(ROOT / "gen").items():
        if not name.startswith("compat/"):  # these are named after other libraries
            assert not names.search(name + data.decode()), name


def leftovers(source, fixed):
    """What specializing should have removed."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.BinOp(ast.Constant(), _, ast.Constant()) | ast.Compare(
                ast.Constant(), _, [ast.Constant()]
            ):
                yield f"constant {ast.unparse(node)}"
            case ast.BinOp(a, op, b):
                idle = {ast.Mult: ("0", "1"), ast.Add: ("0",), ast.BitAnd: ("True",)}
                right = {ast.FloorDiv: ("1",), ast.Mod: ("1",), ast.Sub: ("0",)} | idle
                for side, values in ((a, idle), (b, right)):
                    if isinstance(side, ast.Constant):
                        if repr(side.value) in values.get(type(op), ()):
                            yield f"idle {ast.unparse(node)}"
            case ast.keyword("mask", ast.Constant()):
                yield "constant mask"
            case ast.If(ast.Constant()) | ast.IfExp(ast.Constant()):
                yield f"decided branch on {ast.unparse(node.test)}"
            case ast.Name(name) | ast.arg(name) if name in fixed:
                yield f"fixed {name}"
            case ast.FunctionDef(name, arguments):
                used = {
                    it.id
                    for it in ast.walk(node)
                    if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Load)
                }
                for it in {it.arg for it in arguments.args} - used:
                    yield f"unused argument {it} of {name}"


@host
def test_leftovers_are_noticed():
    source = "def f(x, n, K):\n if True: return load(x * 1 + 0 * K, mask=True) + 2 * 3"
    assert len(set(leftovers(source, {"K"}))) == 7


@host
@pytest.mark.parametrize("source", CONFIG.variants, ids=lambda it: it.name)
def test_committed_variants_hold_nothing_that_is_decided(source):
    for variant in CONFIG.variants[source]:
        folder = ROOT / "generated" / source.name
        fixed = {
            k
            for k, it in variant.assumptions.items()
            if isinstance(it, int | str | None)
        }
        for path in [
            folder / f"{variant.name}.py",
            *folder.glob(f"{variant.name}__*.py"),
        ]:
            text = path.read_text()
            assert list(leftovers(text, fixed)) == [], path
            assert f"Template: {source.folder.name}/{source.template}" in text
            assert all(f"{it}=" in text for it in fixed & source.spec.axes.keys())


def code(family, **keys):
    """A variant's source without its heading."""
    lines = "".join(f"{k.replace('__', '.')} = '{it}'\n" for k, it in keys.items())
    (variant,) = requested(f"[[{family}]]\n{lines}")
    return render_variant(variant).partition("import triton")[2]


@host
@pytest.mark.parametrize(
    "change, gone, new",
    [
        ({"cols": 1000}, "4096", "cell < 1000"),
        ({"cols": "dynamic"}, "4096", "cols"),
        ({"terms": 3}, "static_range(2)", "static_range(3)"),
        ({"strides__x0__terms": 5000}, "x0 + term * 4096", "x0 + term * 5000"),
        ({"strides__x0__terms": "dynamic"}, "x0 + term * 4096", "x0_stride_terms"),
        ({"layout__x1": "per_term"}, "x1 + term * 4096 + cell", "tl.load(x1 + term)"),
        ({"align__x0": "any"}, "@triton.jit ", 'on_alignment=["x0"]'),
        ({"index_bits": 64}, "x0 + plane * 8192", "tl.int64"),
        ({"dtype": "fp32"}, ".to(tl.float32)", "x0_tile * x1_tile"),
        ({"knobs__BLOCK": 256}, "1024", "tl.arange(0, 256)"),
    ],
    ids=str,
)
def test_each_kind_of_axis_changes_the_source(change, gone, new):
    base = {"dtype": "bf16", "terms": 2, "rows": 1, "cols": 4096}
    before, after = code("mul_sum", **base), code("mul_sum", **base | change)
    assert gone in before and gone not in after
    assert new in after and new not in before


@host
def test_a_mask_that_cannot_be_false_is_gone():
    for cols, masked in ((4096, False), ("multiple of 1024", False), (4097, True)):
        source = code("mul_sum", terms=2, rows=1, cols=cols, knobs__BLOCK=1024)
        assert ("mask=" in source) == masked


@host
def test_a_variant_that_is_always_in_place_saves_nothing_for_gradients():
    for in_place in (True, "dynamic"):
        source = code("gated_delta_mixer", T=1, K=16, V=16, in_place=in_place)
        left = {"saving", "unnormed"} & set(re.findall(r"\w+", source))
        assert left == (set() if in_place is True else {"saving", "unnormed"})


@host
def test_a_fixed_flag_leaves_no_branch_and_no_argument():
    no, yes, either = (
        set(re.findall(r"\w+", code("sketched_linear", has_bias=it)))
        for it in (False, True, "dynamic")
    )
    assert not {"bias", "has_bias"} & no
    assert "bias" in yes and "has_bias" not in yes
    assert {"bias", "has_bias"} <= either
