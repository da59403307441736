"""Tuning records, as `gen` reads them."""

import json
import shutil

import pytest
from generating import ENTRY, ONLY, VARIANT, Project, contents, replace_in

from kernfit.config import records
from kernfit.config.reader import load_config
from kernfit.emit.digests import kernels_digest
from kernfit.emit.render import render_variant

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("copied_generics")]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def record(project, architecture, knobs, variant=VARIANT):
    """As `tune` would write it."""
    tuned = load_config(project.config).select()[0]
    path = records.path_of(project.folder, architecture, tuned.source)
    usable = records.usable_knobs(tuned, {"knobs": knobs})
    digest = kernels_digest(render_variant(tuned), render_variant(tuned, usable))
    records.save_record(path, variant, {"knobs": knobs, "kernels": digest})
    return path


def module(project, name):
    return (project.out / "mul_sum" / f"{name}.py").read_text()


def test_records_are_baked_in_by_architecture(project):
    plain = project.generated()
    for architecture, warps in (("sm_80", 2), ("sm_90", 2), ("gfx942", 8)):
        record(project, architecture, {"WARPS": warps})
    assert project.gen("--check").status == 1
    assert project.gen().err == ""

    assert contents(project.out).keys() - plain.keys() == {
        f"mul_sum/{VARIANT}__{it}.py" for it in ("sm_80", "gfx942")
    }
    assert project.variant.read_bytes() == plain[f"mul_sum/{VARIANT}.py"]
    assert "num_warps=2" in module(project, f"{VARIANT}__sm_80")
    assert "num_warps=8" in module(project, f"{VARIANT}__gfx942")
    assert f'"sm_90": "{VARIANT}__sm_80"' in module(project, "table")


def test_removing_a_record_removes_its_file(project):
    plain = project.generated()
    path = record(project, "sm_90", {"WARPS": 2})
    assert project.generated() != plain
    path.unlink()
    assert project.generated() == plain


def launch_also(project, lines):
    template = project.folder / "templates/mul_sum/kernels.py.jinja"
    replace_in(template, "def launch():\n", f"def launch():\n{lines}\n")


@pytest.mark.parametrize("when", ["True", "WARPS == 2", "WARPS != 2"])
def test_a_record_of_other_kernels_is_warned_of_and_applies(project, when):
    """Whether the change reaches the tuned module, the untuned one or both."""
    project.own_family()
    path = record(project, "sm_90", {"WARPS": 2})
    launch_also(project, f"    if {when}:\n        if batch == 0:\n            return")
    status, _, err = project.gen()
    assert status == 0 and f"warning: {path}: stale for {VARIANT}:" in err
    assert "num_warps=2" in module(project, f"{VARIANT}__sm_90")
    assert project.gen("--check").status == 0


@pytest.mark.parametrize("knobs", [{}, {"WARPS": 2}])
def test_a_record_outlasts_all_that_leaves_its_kernels_alone(project, knobs):
    record(project, "sm_90", knobs)
    folder = project.own_family()
    launch_also(project, '    """Words."""\n    # More words.\n{# And more. #}')
    launch_also(project, "    if terms == 3:\n        return")
    (folder / "backward.py.jinja").write_text(
        (folder / "backward.py.jinja").read_text() + "{# changed #}\n"
    )
    (folder.parent / "_shared").mkdir()
    (folder.parent / "_shared/new.py.jinja").write_text("{# unused #}\n")
    for path in [*folder.iterdir(), *project.folder.glob("tuning/*/*")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    moved = Project(shutil.move(project.folder, project.folder.with_suffix(".moved")))
    assert moved.gen()[::2] == (0, "")


def test_only_the_variants_whose_kernels_changed_are_stale(project):
    project.own_family()
    for cols in (256, 512):
        project.configure(ONLY + ENTRY.replace("256", str(cols)))
        record(project, "sm_90", {}, VARIANT.replace("256", str(cols)))
    project.configure(ONLY + ENTRY.replace("256", "[256, 512]"))
    launch_also(project, "    if cols == 512 and batch == 0:\n        return")
    assert "stale for bf16_terms2_rows1_cols512: " in project.gen().err


KERNEL = """
@triton.jit(do_not_specialize=["n"])
def kernel(x, n: tl.constexpr = None):
    tl.static_assert(n > 0, f"{n:>{4}} is too {'few'}")
    tl.store(x + tl.arange(0, 4)[None, :], -1.0, mask=n > 0)
"""


def test_the_digest_is_the_same_in_every_python():
    assert kernels_digest(KERNEL) == "125b8dc283a5321e"


def test_a_tuned_module_may_repeat_a_kernel_or_import_it():
    launch = "def launch(plan):\n    plan.run(kernel, 2)\n"
    imported = kernels_digest(KERNEL, f"from .twin import kernel\n{launch}")
    assert kernels_digest(KERNEL, KERNEL + launch) == imported != kernels_digest(KERNEL)


@pytest.mark.parametrize(
    "old, new",
    [
        ("-1.0", "-1"),
        ("[None, :]", "[:, None]"),
        ("(0, 4)", "(False, 4)"),
        ('["n"]', "[]"),
        ("mask=", "other="),
        (" = None", ""),
        ("    tl.store", "tl.store"),
    ],
)
def test_the_digest_sees_small_changes(old, new):
    assert kernels_digest(KERNEL.replace(old, new)) != kernels_digest(KERNEL)


def test_the_config_overrides_a_record(project):
    project.configure(f"{ONLY}{ENTRY}knobs.WARPS = 8")
    record(project, "sm_90", {"WARPS": 2, "BLOCK": 512}, f"{VARIANT}_warps8")
    assert project.gen().err == ""
    source = module(project, f"{VARIANT}_warps8__sm_90")
    assert "num_warps=8" in source and "tl.arange(0, 512)" in source


@pytest.mark.parametrize(
    "knobs", [{"WARPS": 3}, {"WARPS": True}, {"WARPS": "2); print(1"}, {"GONE": 2}]
)
def test_a_knob_that_is_not_declared_is_warned_of_and_ignored(project, knobs):
    plain = project.generated()
    record(project, "sm_90", knobs)
    assert f"ignoring {list(knobs)}" in project.gen().err
    assert contents(project.out) == plain


def test_a_whole_number_may_have_a_point(project):
    record(project, "sm_90", {"WARPS": 2.0})
    assert project.gen().err == ""
    assert "num_warps=2)" in module(project, f"{VARIANT}__sm_90")


def test_a_record_of_another_variant_is_ignored(project):
    plain = project.generated()
    record(project, "sm_90", {"WARPS": 2}, "../../elsewhere")
    assert project.generated() == plain


@pytest.mark.parametrize(
    "text, cause",
    [
        ("{\r\n<<<<<<< HEAD\r\n", "the merge conflict that starts on line 2"),
        ("", "not valid JSON"),
        ("[]", "format is None"),
        ('{"format": 2}', "format is 2; this kernfit reads format 1"),
        ('{"format": 1}', 'expected "variants"'),
        (json.dumps({"format": 1, "variants": {VARIANT: {}}}), 'with its "knobs"'),
    ],
)
def test_a_broken_record_is_named(project, text, cause):
    plain = project.generated()
    path = record(project, "sm_90", {"WARPS": 2})
    path.write_text(text)
    message = project.refusal()
    assert str(path) in message and cause in message
    assert contents(project.out) == plain


def test_a_folder_must_name_an_architecture(project):
    record(project, "my card", {"WARPS": 2})
    assert "my card: expected an architecture's name" in project.refusal()
