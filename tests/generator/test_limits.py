"""A file that is too large or too deep is refused at once, by a message with the limit."""

import json
import os
import resource
import shutil
import subprocess
import sys

import pytest
from generating import ENTRY, ONLY, Project, kernfit, parsed

from kernfit.capture.command import _read_logs
from kernfit.errors import UserError, suggest
from kernfit.family.loading import BUILT_IN
from kernfit.family.reading import MOST_BYTES, MOST_LEVELS, parse_toml, read_json

pytestmark = pytest.mark.host

TOO_LARGE = "larger than the limit of 16 MiB"
TOO_DEEP = "nested deeper than the limit of 64 levels"
RECORD = "tuning/sm_90/mul_sum.json"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BUILT_IN / "mul_sum", "templates/mul_sum")
    (tmp_path / RECORD).parent.mkdir(parents=True)
    return Project(tmp_path)


def weights(path):
    """4 GB that take no room on the disk."""
    with open(path, "wb") as file:
        file.truncate(4 * 2**30)


def assert_refused(outcome, file, words):
    assert outcome.status == 2 and f"{file}: {words}" in outcome.err


@pytest.mark.parametrize(
    "file",
    [
        "kernels.toml",
        RECORD,
        "templates/mul_sum/family.py",
        "templates/mul_sum/op.py",
        "templates/mul_sum/kernels.py.jinja",
        "templates/mul_sum/cells.py.jinja",
    ],
)
def test_weights_in_place_of_a_projects_file(file, project):
    weights(file)
    assert_refused(kernfit("gen"), file, TOO_LARGE)
    assert not project.out.exists()


@pytest.mark.parametrize("command", ["list", "verify", "tune", "bench", "new own"])
def test_weights_as_the_config_of_any_command(command, project):
    weights("model.bin")
    outcome = kernfit(*command.split(), "--config", "model.bin")
    assert_refused(outcome, "model.bin", TOO_LARGE)
    assert os.path.getsize("model.bin") == 4 * 2**30


def test_weights_as_the_model(project):
    weights("model.bin")
    assert_refused(kernfit("init", "--model", "model.bin"), "model.bin", TOO_LARGE)
    assert project.config.read_text() == ONLY + ENTRY


@pytest.mark.parametrize("option", ["init --model", "list --config"])
def test_input_that_never_ends(option, project):
    assert_refused(kernfit(*option.split(), "/dev/zero"), "/dev/zero", TOO_LARGE)
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        pipe = f"/dev/fd/{endless.stdout.fileno()}"
        assert_refused(kernfit(*option.split(), pipe), pipe, TOO_LARGE)


def test_a_pipe_that_ends_is_read(project):
    text = json.dumps({"model_type": "lfm2"})
    with subprocess.Popen(["echo", text], stdout=subprocess.PIPE) as echo:
        pipe = f"/dev/fd/{echo.stdout.fileno()}"
        assert kernfit("init", "--model", pipe).status == 0
    assert "[[causal_conv1d]]" in project.config.read_text()


def test_a_large_file_of_the_users_in_the_package_is_not_read(project):
    def within_a_gigabyte():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    project.out.mkdir()
    weights(project.out / "weights.py")
    command = [sys.executable, "-m", "kernfit", "gen"]
    subprocess.run(command, check=True, preexec_fn=within_a_gigabyte)
    assert os.path.getsize(project.out / "weights.py") == 4 * 2**30


def test_a_file_of_just_the_limit_is_read(project):
    text = '{"model_type": "lfm2"}'.ljust(MOST_BYTES)
    for extra, status in (("", 0), (" ", 2)):
        (project.folder / "config.json").write_text(text + extra)
        assert kernfit("init", "--model", ".").status == status


@pytest.mark.parametrize("levels", [100, 100_000])
@pytest.mark.parametrize("opens, closes", [("[", "]"), ('{"a":', "}")])
def test_deep_json(levels, opens, closes, project):
    for file, command in (("config.json", "init --model ."), (RECORD, "gen")):
        (project.folder / file).write_text(opens * levels + "1" + closes * levels)
        assert_refused(kernfit(*command.split()), file, TOO_DEEP)


DEEP_TOML = {
    "lists": lambda n: "a = " + "[" * (n - 1) + "]" * (n - 1),
    "tables": lambda n: "a = " + "{a = " * (n - 1) + "1" + "}" * (n - 1),
    "key": lambda n: ".".join("a" * n) + " = 1",
    "quoted key": lambda n: " . ".join(['"a\\""'] * n) + " = 1",
    "key in a table": lambda n: "a = {b = 1, " + ".".join("a" * (n - 1)) + " = 1}",
    "header": lambda n: "[" + ".".join("a" * (n - 1)) + "]",
}


@pytest.mark.parametrize("kind", DEEP_TOML)
def test_deep_toml(kind):
    assert parse_toml(DEEP_TOML[kind](MOST_LEVELS), "file")
    for levels in (MOST_LEVELS + 1, 200_000):
        with pytest.raises(UserError, match=f"kernels.toml: {TOO_DEEP}"):
            parsed(DEEP_TOML[kind](levels))


def test_json_of_just_the_limits_depth_is_read(tmp_path):
    (tmp_path / "deep.json").write_text("[" * MOST_LEVELS + "]" * MOST_LEVELS)
    assert read_json(tmp_path / "deep.json")


@pytest.mark.parametrize(
    "file, text",
    [
        ("op.py", "x = " + "-" * 50_000 + "1"),
        ("kernels.py.jinja", "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}"),
        ("kernels.py.jinja", '{% include "kernels.py.jinja" %}'),
        ("kernels.py.jinja", "def launch():\n    x = " + " + ".join(["rows"] * 5000)),
        ("kernels.py.jinja", "def launch():\n    x = " + "-" * 50_000 + "rows"),
    ],
    ids=["module", "Jinja", "include", "sum", "signs"],
)
def test_deep_code(file, text, project):
    (project.folder / "templates/mul_sum" / file).write_text(text)
    assert_refused(kernfit("gen"), file, "nested too deeply to read within Python's")


def test_a_damaged_capture_log_keeps_its_calls(tmp_path):
    call = json.dumps(["mul_sum", {"cols": 8}])
    (tmp_path / "1.jsonl").write_text(f"{call}\n{'[' * 100_000}\n{call}\n{call[:9]}")
    with open(tmp_path / "2.jsonl", "wb") as log:
        log.truncate(3 * MOST_BYTES)
    assert [it.facts for it in _read_logs(tmp_path)["mul_sum"]] == [{"cols": 8}]


def test_only_a_near_name_is_suggested():
    assert suggest("auto", ["fp32", "bf16"]) == "expected one of fp32, bf16"
    with pytest.raises(
        UserError, match="expected one of 2, 3, 4, 5, 6, 7, 8, dynamic$"
    ):
        parsed("[[causal_conv1d]]\nW = 16")
