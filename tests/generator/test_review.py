"""A package is small, and its files and functions say what they are."""

import ast
import importlib
import json
import re

import pytest
from conftest import ROOT
from generating import (
    ENTRY,
    ONLY,
    VARIANT,
    Project,
    kernfit,
    parsed,
    replace_in,
    requested,
)

from kernfit.config import records
from kernfit.emit.filling import WIDTH, filled
from kernfit.errors import UserError
from kernfit.harness.loading import Package

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("copied_generics")]

MODEL = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MOST_LINES = 26_500
NAMED = f'{ONLY}{ENTRY}name = "experts"\n'
KERNELS = [
    it for it in ROOT.glob("generated/*/*.py") if "\ndef launch(" in it.read_text()
]


def initialized(folder, **changes):
    (folder / "config.json").write_text(json.dumps(MODEL | changes))
    config = folder / "kernels.toml"
    assert kernfit("init", "--model", folder, "--config", config).status == 0
    return config.read_text()


def test_a_models_package_is_small_and_named_for_it(tmp_path):
    files = Project(tmp_path, initialized(tmp_path)).generated()
    assert sum(it.count(b"\n") for it in files.values()) <= MOST_LINES
    variants = {it.split("/")[1] for it in files if b"\ndef launch(" in files[it]}
    assert variants == {
        "generic.py",
        "qwen3_5_decode.py",
        "qwen3_5_prefill.py",
        "qwen3_5_prefill_index64.py",
    }
    assert (
        b"def launch_with" not in files["gated_delta_mixer/qwen3_5_prefill_index64.py"]
    )


def test_a_second_model_of_one_type_gets_other_names(tmp_path):
    initialized(tmp_path)
    labels = {
        it.label for it in requested(initialized(tmp_path, linear_num_value_heads=48))
    }
    assert {f"gated_delta_mixer/qwen3_5_decode{it}" for it in ("", "_hv48")} <= labels


def test_a_name_is_followed_by_what_differs():
    text = NAMED.replace("256", "[256, 512]") + "backward = true\n"
    assert [it.label for it in requested(text)] == [
        f"mul_sum{way}/experts_cols{n}" for way in ("", "_backward") for n in (256, 512)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "",
        "../x",
        "a.b",
        "größe",
        "1a",
        "_a",
        "generic",
        "Table",
        "if",
        "a" * 49,
        7,
        ["a"],
    ],
)
def test_a_name_that_no_file_can_have_is_refused(name):
    with pytest.raises(UserError, match="entry 1: name: .* is not valid; expected"):
        parsed(f"{ONLY}{ENTRY}name = {json.dumps(name)}")


@pytest.mark.parametrize("first, name", [(NAMED, "experts"), (ONLY + ENTRY, VARIANT)])
def test_two_variants_cannot_have_one_name(first, name):
    with pytest.raises(
        UserError, match=f"entry 2: the name {name} is taken by .* entry 1"
    ):
        parsed(f'{first}[[mul_sum]]\nname = "{name}"')


def test_a_record_applies_whatever_its_entry_is_called(tmp_path):
    project = Project(tmp_path, NAMED)
    path = records.path_of(tmp_path, "sm_90", requested(NAMED)[0].source)
    records.save_record(path, VARIANT, {"knobs": {"WARPS": 2}})
    assert b"num_warps=2" in project.generated()["mul_sum/experts__sm_90.py"]
    project.configure(NAMED.replace("256", "512"))
    assert "mul_sum/experts__sm_90.py" not in project.generated()


def test_a_changed_entry_does_not_run_under_its_former_guards(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # it goes by whole seconds
    project = Project(tmp_path, NAMED)
    project.generated()
    package = Package(project.out)
    project.configure(NAMED.replace("256", "512"))
    project.generated()
    importlib.invalidate_caches()
    for module in ("experts", "table"):
        with pytest.raises(ImportError, match="a change of the entry experts"):
            package.module(f"mul_sum.{module}")
    assert Package(project.out).module("mul_sum.experts").launch


def test_the_package_is_marked_as_generated_unless_its_owner_says_otherwise(tmp_path):
    project = Project(tmp_path)
    assert project.generated()[".gitattributes"].endswith(
        b"\n*.py linguist-generated\n"
    )
    (project.out / ".gitattributes").write_text("* -diff\n")
    assert project.generated()[".gitattributes"] == b"* -diff\n"


@pytest.mark.parametrize(
    "decorator",
    [
        "triton.autotune([], key=[])",
        "numba.jit",
        "triton.jit(noinline=True)",
        "triton.jit(do_not_specialize='batch')",
    ],
)
def test_an_unknown_decorator_is_refused(tmp_path, decorator):
    project = Project(tmp_path)
    template = project.own_family() / "kernels.py.jinja"
    line = replace_in(template, "def launch():", f"@{decorator}\ndef launch():")
    assert (
        f"{template}:{line}: launch has the decorator @{decorator},"
        in project.refusal()
    )


@pytest.mark.parametrize(
    "statement",
    [
        "plan.run(kernel, " + ", ".join(f"argument{i}" for i in range(40)) + ")",
        "total = " + " + ".join(f"first{i} * (second{i} - 1)" for i in range(20)),
        "return " + " and ".join(f"(not flag{i}) & (a or b > {i})" for i in range(20)),
        "x = a and (b or c > 1) and (d if e else f > 0) and (not g) and (h > 0) == i",
        "f(" + ", ".join(["'a, (b'", '"it\'s"', "'say \"]\"'", "x[1:, ::2]"] * 9) + ")",
    ],
)
def test_filling_keeps_the_meaning_and_the_width(statement):
    text = filled(statement)
    assert ast.dump(ast.parse(text)) == ast.dump(ast.parse(statement))
    assert max(map(len, text.split("\n"))) <= WIDTH
    assert text.count("\n") <= len(statement) // (WIDTH - 30) + 1


def test_each_triton_function_names_its_template():
    above = r"(?:^# (\S+)\n)?^@triton\.jit.*?(?:  # (\S+))?\n(?: .*\n)*def (\w+)"
    origins = {
        (path.parent.name, name): before or beside
        for path in KERNELS
        for before, beside, name in re.findall(above, path.read_text(), re.M)
    }
    assert all((ROOT / "templates" / it).is_file() for it in origins.values())
    assert origins["mul_sum", "few_terms"] == "mul_sum/kernels.py.jinja"
    assert origins["gated_delta_mixer", "layer_step"].startswith("gated_delta_mixer/")
    assert origins["gated_delta_rule", "step"].startswith("_shared/kernels/")


def test_no_function_is_numbered_and_no_noise_is_left():
    noise = r"^def (?:\w+_[3-9]|(?!in_base_2)\w+_2)\(|\(0 - \w+\)|// 1\b|tl\.cast\(1, tl\.int64\) \*|\* \d+ > 0"
    for path in KERNELS:
        assert re.findall(noise, path.read_text(), re.M) == [], path


def test_a_workaround_stays_by_its_reason():
    seen = 0
    for path in KERNELS:
        for function in path.read_text().split("\n\n\n"):
            if ">> 31 >> 1" in function:
                assert re.search(r'def tied\w*\(.*\n +"""', function), path
                seen += 1
    assert seen
