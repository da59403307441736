"""Tuning records, as `gen` reads them."""

import json

import pytest
from generating import ENTRY, ONLY, VARIANT, Project, contents

from kernfit.config import records
from kernfit.config.reader import load_config

pytestmark = pytest.mark.host


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def record(project, architecture, knobs, variant=VARIANT):
    source = next(iter(load_config(project.config).variants))
    path = records.path_of(project.folder, architecture, source)
    fields = {"knobs": knobs, "template": records.template_hash(source)}
    records.save_record(path, variant, fields)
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


def test_a_stale_record_is_warned_of_and_applies(project):
    template = project.own_family() / "kernels.py.jinja"
    path = record(project, "sm_90", {"WARPS": 2})
    template.write_text("{# changed #}\n" + template.read_text())
    status, _, err = project.gen()
    assert status == 0 and f"warning: {path}: stale for {VARIANT}" in err
    assert "num_warps=2" in module(project, f"{VARIANT}__sm_90")
    assert project.gen("--check").status == 0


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


def test_a_record_of_another_variant_is_ignored(project):
    plain = project.generated()
    record(project, "sm_90", {"WARPS": 2}, "../../elsewhere")
    assert project.generated() == plain


@pytest.mark.parametrize(
    "text, cause",
    [
        ("<<<<<<< HEAD", "not valid JSON"),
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
