"""`families` pulls in the families that those import."""

import pytest
from generating import ENTRY, Project, kernfit, parsed, python

from kernfit.config.reader import load_config
from kernfit.scaffold.command import write_family

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("copied_generics")]


@pytest.fixture
def project(tmp_path):
    """Three families of the user's, of which the config names one."""
    project = Project(tmp_path, "")
    for name in ("outer", "middle", "unused"):
        write_family(name, project.config)
    project.configure('families = ["outer"]\n')
    return project


def imports(project, family, text):
    path = project.folder / "templates" / family / "extra.py"
    path.write_text(f"{text}\n")
    return path


def families(project):
    return {it.name for it in load_config(project.config).variants}


def test_imports_are_followed_to_the_end_and_may_go_round(project):
    imports(project, "outer", "from ..middle.op import middle")
    imports(project, "middle", "from ..outer import op\nfrom ..mul_sum.op import *")
    project.configure(f'families = ["outer"]\n{ENTRY}')
    assert families(project) == {"outer", "middle", "mul_sum", "mul_sum_backward"}
    project.generated()
    code = (
        "import generated.outer.extra, generated.middle.extra as it; print(it.mul_sum)"
    )
    assert "function mul_sum" in python("-c", code, cwd=project.folder)
    assert project.variant.exists()


@pytest.mark.parametrize(
    "text",
    [
        "from .. import middle",
        "from ..ops import explain, middle as other",
        "def later():\n    from ..middle import op",
    ],
)
def test_each_form_of_import_counts(project, text):
    imports(project, "outer", text)
    assert families(project) == {"outer", "middle"}


def test_what_names_no_family_or_is_optional_pulls_in_nothing(project):
    lines = ["from .. import ops, nn", "from .._shared import checks", "import middle"]
    lines += ["from .op import outer", "from ..helpers import mine", "# from ..middle"]
    lines += ["try:", "    from .. import middle, absent", "except ImportError: pass"]
    imports(project, "outer", "\n".join(lines))
    project.out.mkdir()
    (project.out / "helpers.py").write_text("mine = 1\n")
    assert families(project) == {"outer"} and project.gen().status == 0


def test_a_family_that_does_not_exist_is_named_and_can_then_be_made(project):
    path = imports(project, "outer", "\nfrom ..midle.op import midle")
    message = project.refusal()
    assert f"{path}:2: there is no family 'midle'" in message
    assert "did you mean 'middle'" in message and not project.out.exists()
    assert kernfit("new", "midle", "--config", project.config).status == 0
    assert "midle/op.py" in project.generated()


@pytest.mark.parametrize(
    "name", "diag_ssm linear_attention mul_sum sketched_linear solve_tril".split()
)
def test_the_first_families_stand_alone(name):
    assert {it.folder.name for it in parsed(f'families = "{name}"').variants} == {name}
