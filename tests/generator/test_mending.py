"""`gen` mends its own files after a merge, and loses no edit."""

import subprocess

import pytest
from generating import ENTRY, ONLY, Project, contents

from kernfit.harness.jobs import find_jobs

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("copied_generics")]


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.generated()
    return project


def merged(folder, ours, base, theirs, *options):
    """What git leaves of a conflict."""
    for name, data in dict(ours=ours, base=base, theirs=theirs).items():
        (folder / name).write_bytes(data)
    command = ["git", "merge-file", "-p", *options, "ours", "base", "theirs"]
    data = subprocess.run(command, cwd=folder, capture_output=True).stdout
    assert data.startswith(b"<<<<<<<")
    return data


def copies(project):
    return contents(project.out / ".edited")


def test_conflicts_are_mended(project, tmp_path):
    table = project.out / "mul_sum/table.py"
    base, sides = table.read_bytes(), []
    for cols in ("512", "1024"):
        project.configure(ONLY + ENTRY.replace("256", cols))
        sides.append(project.generated()["mul_sum/table.py"])
    forms = [
        merged(tmp_path, sides[0], base, sides[1], *options)
        for options in ([], ["--diff3"], ["--marker-size=12"])
    ]
    forms += [forms[1].replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + forms[0]]
    for number, data in enumerate(forms, 1):
        table.write_bytes(data)
        assert f"or by a merge: {table}" in project.gen("--check").out
        status, _, err = project.gen()
        assert status == 0 and f".edited/mul_sum/table.py.{number}" in err
        assert table.read_bytes() == sides[1]
        assert copies(project)[f"mul_sum/table.py.{number}"] == data


def test_an_orphan_in_conflict_goes_and_is_kept(project, tmp_path):
    text = project.variant.read_bytes()
    data = merged(tmp_path, text, b"", b"# theirs\n")
    project.variant.write_bytes(data)
    project.configure(ONLY)
    assert "is now removed; a copy is in" in project.gen().err
    assert not project.variant.exists() and [*copies(project).values()] == [data]


def test_a_foreign_file_in_conflict_is_refused_or_left(project, tmp_path):
    quoted = b"\n" + project.variant.read_bytes()
    data = merged(tmp_path, b"a = 1\n" + quoted, b"a = 0\n", b"a = 2\n")
    (project.out / "mine.py").write_bytes(data)
    assert project.generated()["mine.py"] == data
    (project.out / "ops.py").write_bytes(data)
    assert "did not write" in project.refusal()
    assert (project.out / "ops.py").read_bytes() == data


def test_a_conflict_in_the_config_is_named(project):
    project.configure(f"{ONLY}<<<<<<< HEAD\n{ENTRY}=======\n>>>>>>> other\n")
    assert "resolve the merge conflict that starts on line 2" in project.refusal()


def test_every_edit_is_kept_outside_the_package(project):
    plain, jobs = project.variant.read_bytes(), find_jobs(project.config)
    edits = [plain + b"# caf\xe9\r\n", plain + b"# second\n"]
    for number, data in enumerate(edits, 1):
        project.variant.write_bytes(data)
        copy = project.out / ".edited/mul_sum" / f"{project.variant.name}.{number}"
        assert f"is now rewritten; a copy is in {copy}\n" in project.gen().err
        assert project.variant.read_bytes() == plain
    assert [*copies(project).values()] == edits
    assert project.gen("--check").status == 0
    assert find_jobs(project.config) == jobs

    project.variant.write_bytes(plain + b"# third\n")
    project.configure('families = ["solve_tril"]')
    project.generated()
    assert [*copies(project).values()] == [*edits, plain + b"# third\n"]
    assert not (project.out / "mul_sum").exists()


def test_an_edit_that_cannot_be_kept_is_not_replaced(project):
    project.variant.write_text(project.variant.read_text() + "# mine\n")
    (project.out / ".edited").write_text("in the way")
    before = contents(project.out)
    assert ".edited" in project.refusal()
    assert contents(project.out) == before
