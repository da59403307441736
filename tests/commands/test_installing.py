"""kernfit works when it is installed outside the checkout. Needs no network."""

import os
import re
import shutil
import subprocess

import pytest
from conftest import DEVICE, ROOT
from generating import Project, contents, python

FOLDERS = {"gen": "", "templates": "templates/", "generated": "kernels/"}
OFFLINE = [
    "--quiet",
    "--no-index",
    "--no-deps",
    "--no-build-isolation",
    "--no-cache-dir",
]


@pytest.fixture
def source(tmp_path):
    """A copy of the project, with a subpackage and data that no list names."""
    pytest.importorskip("setuptools", minversion="77")
    folder = tmp_path / "source"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    (folder / "gen/later/__pycache__").mkdir(parents=True)
    for name in ("__init__.py", "data.toml", "text.py.jinja", "__pycache__/left.pyc"):
        (folder / "gen/later" / name).touch()
    return folder


def wheel(source):
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    (path,) = source.glob("dist/*.whl")
    return path


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.compiles
@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_command_and_the_operations_work(tmp_path, source, origin):
    site = tmp_path / "site"
    python(
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--no-compile",
        "--target",
        site,
        origin(source),
    )
    tops = {it.name for it in site.iterdir() if it.suffix != ".dist-info"}
    assert tops == {"bin", "kernfit"}
    assert contents(site / "kernfit") == {
        place + name: data
        for folder, place in FOLDERS.items()
        for name, data in contents(source / folder).items()
    }
    assert not list(site.rglob("*.pyc"))
    shutil.rmtree(source)

    project = Project(tmp_path / "project")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    outside = {"cwd": project.folder, "env": os.environ | {"PYTHONPATH": path}}
    (info,) = site.glob("*.dist-info")
    needs = (info / "METADATA").read_text().splitlines()
    assert [it for it in needs if re.match("Requires-Dist: (torch|triton)", it)] == [
        "Requires-Dist: torch"
    ]
    version = python(site / "bin/kernfit", "--version", **outside)
    assert version.split() == info.stem.split("-")
    python(site / "bin/kernfit", "gen", **outside)
    assert contents(project.out) == Project(tmp_path / "here").generated()

    (project.folder / "config.json").write_text('{"model_type": "lfm2"}')
    added = python(site / "bin/kernfit", "init", "--model", ".", **outside)
    assert "2 entries added" in added

    script = f"""
import sys, torch
from kernfit.family import loading as families
from kernfit import ops

x = torch.ones(2, 3, 4, device="{DEVICE}")
print(ops.mul_sum(x, x).unique().item())
sys.modules['fla'] = None  # which transformers would take seconds to import
import kernfit, transformers
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
sizes = dict(hidden_size=8, num_heads=2, head_dim=8, state_size=4, n_groups=1)
layer = Mamba2Mixer(transformers.Mamba2Config(**sizes), 0).to("{DEVICE}")
assert kernfit.accelerate(layer)(torch.ones(1, 2, 8, device="{DEVICE}")).isfinite().all()
for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "kernfit" and getattr(module, "__file__", None):
        assert module.__file__.startswith({str(site)!r}), module
"""
    assert python("-c", script, **outside) == "3.0\n"
