"""After `kill -9` no worker lives on, and the next run clears what was staged."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from generating import ENTRY, ONLY, Project, contents

pytestmark = pytest.mark.host

BUSY = """
import os, sys

def spin(_=None):
    os.write(1, b"busy\\n")
    while True:
        pass

if __name__ == "__main__":
"""
FORKED = """
    from kernfit.emit import package
    package.cores = lambda: 2
    package._in_parallel([spin] * 24)
"""
SPAWNED = """
    from kernfit.harness.workers import Pool
    list(Pool(1, interpret=True).map(spin, [0]))
"""
# Stops at its first rename, with all that it will write staged.
PAUSED = """
import os, sys
from pathlib import Path
from kernfit import cli, files

def replace(*paths, rename=os.replace):
    print("busy", flush=True)
    sys.stdin.read()
    rename(*paths)

os.replace = replace
if sys.argv[1] == "gen":
    cli.main()
files.write_file(Path(sys.argv[1]), b"new")
"""


@contextlib.contextmanager
def running(folder, script, *arguments, busy=1):
    """A script in a process group of its own, once it has said that it is busy."""
    (folder / "script.py").write_text(script)
    command = [sys.executable, folder / "script.py", *arguments]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            for _ in range(busy):
                assert process.stdout.readline() == "busy\n"
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def staged(project):
    return {it.parent for it in project.folder.rglob(".kernfit-*")}


@pytest.mark.parametrize(
    "pool, workers", [(FORKED, 2), (SPAWNED, 1)], ids=["forked", "spawned"]
)
def test_workers_end_in_the_middle_of_a_job(tmp_path, pool, workers):
    with running(tmp_path, BUSY + pool, busy=workers) as process:
        process.kill()
        # The output ends only when every worker has let go of it.
        assert process.communicate(timeout=60)[0] == ""


def test_a_run_with_nothing_to_write_clears_what_killed_ones_left(tmp_path):
    project = Project(tmp_path / "project")
    project.generated()
    before, record = contents(project.folder), project.folder / "tuning/sm_90/new.json"
    project.configure(ONLY + ENTRY.replace("256", "512"))
    for arguments in (["gen", "--config", project.config], [project.config], [record]):
        with running(tmp_path, PAUSED, *arguments) as process:
            process.kill()
    project.configure(ONLY + ENTRY)

    assert project.gen("--check").status == 0
    assert staged(project) == {project.out, project.folder, record.parent}
    assert "0 files written" in project.gen().out
    assert not staged(project) and contents(project.folder) == before


def test_the_folder_of_a_live_run_is_left(tmp_path):
    project = Project(tmp_path / "project")
    with running(tmp_path, PAUSED, project.folder / "notes") as process:
        project.generated()
        process.communicate(timeout=60)
    assert process.returncode == 0 and not staged(project)
    assert (project.folder / "notes").read_bytes() == b"new"


def test_only_staged_files_are_cleared(tmp_path):
    project = Project(tmp_path / "project")
    mine = [".kernfit-rc", ".kernfit-settings/a.toml", ".kernfit-0123abcd/0.new/notes"]
    unlocked = ".kernfit-k3_x9qzw/0.new"  # as version 0.1.0 leaves it
    for name in [*mine, unlocked, "../elsewhere/0.new"]:
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text("text")
    (project.folder / ".kernfit-empty").mkdir()
    (project.folder / ".kernfit-89abcdef").symlink_to(tmp_path / "elsewhere")
    before = {*tmp_path.rglob("*")}
    project.generated()
    left = project.folder / unlocked
    assert before - {*tmp_path.rglob("*")} == {left, left.parent}
