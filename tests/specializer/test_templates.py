"""A user's own templates, and what is said of their faults."""

import pytest
from generating import ENTRY, ONLY, VARIANT, Project, replace_in

from kernfit.family.loading import BUILT_IN

pytestmark = pytest.mark.host

LAUNCH = "def launch():\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_users_family_shadows_the_built_in_one(project):
    built_in = project.generated()
    template = project.own_family() / "kernels.py.jinja"
    assert project.generated() == built_in
    replace_in(template, "few_terms():", "mine():")
    replace_in(template, "few_terms[", "mine[")
    assert b"def mine(" in project.generated()[f"mul_sum/{VARIANT}.py"]
    assert "mine" not in (BUILT_IN / "mul_sum/kernels.py.jinja").read_text().split()
    assert not list(template.parent.glob("__pycache__"))


def test_templates_saved_on_windows_give_the_same_output(project):
    built_in = project.generated()
    for path in project.own_family().iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert project.generated() == built_in


@pytest.mark.parametrize(
    "line, cause",
    [
        ("{{ colz }}", "'colz' is undefined"),
        ("{% if colz %}{% endif %}", "'colz' is undefined"),
        ("{% if batch > 1 %}{% endif %}", "'batch' is not fixed in this variant"),
        ("{% iff cols %}", "unknown tag 'iff'"),
        ('{% include "absent.jinja" %}', "no template absent.jinja"),
        ("absent_kernel[1]()", "'absent_kernel' is not defined"),
        ("few_terms[absent_size]()", "'absent_size' is undefined"),
        ("sizes = = 1", "invalid syntax"),
        ("del cols", "cannot hold this kind of statement"),
    ],
)
def test_a_fault_is_shown_with_template_and_line(project, line, cause):
    template = project.own_family() / "kernels.py.jinja"
    number = replace_in(template, LAUNCH, f"{LAUNCH}    {line}\n") + 1
    message = project.refusal()
    assert f"{template}:{number}: " in message and cause in message


def test_an_undefined_name_in_a_kernel_is_shown_with_its_line(project):
    template = project.own_family() / "kernels.py.jinja"
    number = replace_in(template, "tl.program_id(0)", "tl.program_id(axis_zero)")
    assert f"{template}:{number}: 'axis_zero' is undefined" in project.refusal()


def test_a_fault_in_an_included_template_is_shown_there(project):
    folder = project.own_family()
    (folder / "more.py.jinja").write_text("\n\n{{ colz }}\n")
    replace_in(
        folder / "kernels.py.jinja", LAUNCH, '{% include "more.py.jinja" %}\n' + LAUNCH
    )
    assert f"{folder}/more.py.jinja:3: 'colz' is undefined" in project.refusal()


def test_a_fault_in_a_worker_process_is_one_message(project):
    project.configure(ONLY + ENTRY.replace("256", str(list(range(200, 230)))))
    template = project.own_family() / "kernels.py.jinja"
    number = replace_in(template, LAUNCH, "{{ colz }}\n" + LAUNCH)
    assert f"{template}:{number}: 'colz' is undefined" in project.refusal()


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('Dtype("dtype"', 'Dtyp("dtype"', "NameError: name 'Dtyp' is not defined"),
        ('"x1_dtype", "of x1"', '"dtype", "of x1"', "'dtype' is declared twice"),
        ('Input("x0", SHAPE', 'Input("x0", "depth"', "x0 uses 'depth', which is not"),
        ('"dtype if dtype', '"dtype iff dtype', "is not a Python expression"),
        ('"WARPS", "4"', '"WARPS", 4', "4 is not a Python expression in quotes"),
    ],
)
def test_a_wrong_declaration_is_named(project, old, new, cause):
    path = project.own_family() / "family.py"
    replace_in(path, old, new)
    message = project.refusal()
    assert str(path) in message and cause in message


@pytest.mark.parametrize("name", ["My-Family", "class", "ops", "norm_backward"])
def test_a_family_needs_a_usable_name(project, name):
    folder = project.own_family()
    folder.rename(folder.with_name(name))
    assert f"{name!r} cannot name a family" in project.refusal()
