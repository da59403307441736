"""`init`, `new` and `capture` as commands, and what they do to a config."""

import codecs
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from fitting import kernfit

from kernfit.config.reader import load_config

pytestmark = pytest.mark.host

CONFIG = Path("kernels.toml")

# Reports a call as a package would, without the time that importing torch takes.
PRELUDE = """
import os, signal, sys, time
from kernfit.templates._shared.dispatch.recording import record

def call(H=2, operation="solve_tril"):
    record(operation, dict(
        dtype="float32", output_dtype="float32", B=1, T=32, H=H, BT=16, packed=False,
        diagonal_blocks=False, precision="split", index_bits=32, A_aligned=True,
        A_stride_T=16 * H, A_stride_H=16, A_stride_BT=1,
    ))
"""
ENTRY = """
[[solve_tril]]
name = "script"
dtype = "fp32"
H = 2
BT = 16
sample = {B = 1, T = 32}
"""
USERS = """\
# Größen: keep me
out = "generated"   # and me

[[solve_tril]]
BT = 64  # first

# between
[[mul_sum]]
terms = 2

[[solve_tril]]
BT = 32
# last
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture(body="call()", *arguments, options=()):
    Path("script.py").write_text(f"{PRELUDE}\n{body}\n")
    return kernfit("capture", *options, "script.py", *arguments)


def written():
    return tomllib.loads(CONFIG.read_text())


def test_init_requests_nothing_and_replaces_nothing(capsys):
    assert kernfit("init") == 0
    assert all(it.generic for it in load_config(CONFIG).select())
    CONFIG.write_text("# mine")
    assert kernfit("init") == 2
    assert "exists already" in capsys.readouterr().err
    assert CONFIG.read_text() == "# mine"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "mark, encoding",
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_capture_only_appends_and_only_once(mark, encoding, newline):
    def encoded(text):
        return mark + text.replace("\n", newline).encode(encoding)

    CONFIG.write_bytes(encoded(USERS))
    for _ in range(2):
        assert capture() == 0
        assert CONFIG.read_bytes() == encoded(USERS + ENTRY)


def test_a_missing_config_is_created_and_the_import_printed(capsys):
    assert capture() == 0
    assert CONFIG.read_text().endswith(ENTRY)
    assert "    from generated import ops\n" in capsys.readouterr().out


def test_the_import_follows_out(capsys):
    CONFIG.write_text('out = "model/kernels"')
    assert capture() == 0
    assert "    from model.kernels import ops\n" in capsys.readouterr().out


def test_arguments_after_the_script_are_its_own():
    arguments = ["--config", "x", "--help", "--", "-v", "a b"]
    body = f"assert sys.argv[1:] == {arguments}; call()"
    assert capture(body, *arguments, options=["--config", "sub/other.toml"]) == 0
    assert Path("sub/other.toml").read_text().endswith(ENTRY)
    assert not CONFIG.exists()


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "jobs.train"],
        [sys.executable, "-u", "-m", "jobs.train"],
        ["launch"],
        ["./bin/launch"],
        ["jobs/marked"],
    ],
    ids=["module", "python", "on the path", "by its path", "executable script"],
)
def test_a_module_or_any_command(words, monkeypatch, capsys):
    body = f"{PRELUDE}\nassert sys.argv[1:] == ['-m', '--config', 'a b']; call()"
    files = {
        "jobs/train.py": body,
        "jobs/marked": body,
        "bin/launch": f'#!/bin/sh\nexec "{sys.executable}" -m jobs.train "$@"\n',
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    Path("launch").mkdir()
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    assert kernfit("capture", *words, "-m", "--config", "a b") == 0
    name = "train" if words[0] == "-m" else Path(words[0]).stem
    assert CONFIG.read_text().endswith(ENTRY.replace("script", name))
    assert "    from generated import ops" in capsys.readouterr().out


def test_a_command_that_cannot_start_says_why(capsys):
    Path("run").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    Path("run").chmod(0o755)
    assert kernfit("capture", "./run") == 2
    assert "ends as on Windows" in capsys.readouterr().err


def test_captures_that_end_together_keep_each_others_entries():
    Path("ready").mkdir()
    Path("script.py").write_text(f"""{PRELUDE}
call(int(sys.argv[1])), call(9), open("ready/" + sys.argv[1], "w")
for _ in range(6000):
    if len(os.listdir("ready")) < 4:
        time.sleep(0.01)
""")
    command = [sys.executable, "-m", "kernfit", "capture", "script.py"]
    runs = [subprocess.Popen([*command, it]) for it in "2345"]
    assert [it.wait() for it in runs] == [0] * 4
    assert sorted(it["H"] for it in written()["solve_tril"]) == [2, 3, 4, 5, 9]
    assert sorted(os.listdir()) == ["kernels.toml", "ready", "script.py"]


def families():
    return {it.folder.name for it in load_config(CONFIG).variants}


def test_a_new_package_has_only_the_families_in_use():
    assert kernfit("init") == 0
    assert {"mul_sum", "ssd"} < families()
    CONFIG.write_text(CONFIG.read_text() + "[[mul_sum]]\nterms = 2\n")
    assert capture() == 0
    assert families() == {"mul_sum", "solve_tril"}


def test_a_config_that_lists_no_families_keeps_them_all():
    CONFIG.write_text(USERS, "utf-8")
    assert capture() == 0
    assert "ssd" in families()


@pytest.mark.parametrize(
    "ending, words",
    [
        ("raise RuntimeError", "exited with status 1"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by signal 9"),
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)", "interrupted"),
    ],
)
def test_calls_are_kept_if_the_script_stops(ending, words, capsys):
    assert capture(f"call(); {ending}") == 1
    assert CONFIG.read_text().endswith(ENTRY)
    assert words in capsys.readouterr().err


def test_several_processes_and_gradients():
    body = """
if os.fork():
    call(2), os.wait()
else:
    call(4), call(4, "solve_tril_backward")
"""
    assert capture(body) == 0
    found = [(it["H"], it.get("backward")) for it in written()["solve_tril"]]
    assert found == [(2, None), (4, True)]


def test_strict_is_off_in_the_script(monkeypatch):
    monkeypatch.setenv("KERNFIT_STRICT", "1")
    body = """
assert "KERNFIT_STRICT" not in os.environ
os.environ["KERNFIT_STRICT"] = "1"
call()
assert "KERNFIT_STRICT" not in os.environ
"""
    assert capture(body) == 0


def test_an_edit_during_the_run_is_kept():
    CONFIG.write_text("# before\n")
    assert capture("call(); open('kernels.toml', 'a').write('# during')") == 0
    assert CONFIG.read_text() == "# before\n# during\n" + ENTRY


def test_entries_are_printed_if_the_config_cannot_take_them(capsys):
    assert capture("call(); open('kernels.toml', 'w').write('oops')") == 2
    assert CONFIG.read_text() == "oops"
    assert ENTRY.lstrip().replace('name = "script"\n', "") in capsys.readouterr().out


@pytest.mark.parametrize(
    "setting", ['"mul_sum"  # few', '["mul_sum"]  # few', '[\n  "mul_sum",  # few\n]']
)
def test_families_is_extended(setting):
    rest = "\n\n# sums\n[[mul_sum]]\nterms = 2\n"
    CONFIG.write_text(f"families = {setting}{rest}")
    assert capture() == 0
    assert written()["families"] == ["mul_sum", "solve_tril"]
    assert "# few" in CONFIG.read_text() and CONFIG.read_text().endswith(rest + ENTRY)


def test_a_single_table_becomes_one_of_several():
    CONFIG.write_text("[solve_tril]  # mine\nBT = 64\n")
    assert capture() == 0
    assert CONFIG.read_text() == "[[solve_tril]]  # mine\nBT = 64\n" + ENTRY


def test_an_unknown_family_does_not_cost_the_others(capsys):
    assert capture("call(); call(2, 'other')") == 1
    assert CONFIG.read_text().endswith(ENTRY)
    assert "no family 'other'" in capsys.readouterr().err


def test_mistakes_stop_capture_before_the_script_runs(capsys):
    assert kernfit("capture", "absent.py") == 2
    CONFIG.write_text("[[mul_sun]]")
    assert capture("open('ran', 'w')") == 2
    assert not Path("ran").exists()
    errors = capsys.readouterr().err
    assert "absent.py: no such script" in errors and "mul_sum" in errors


def test_a_script_without_calls_is_warned_of(capsys):
    CONFIG.write_text(USERS, "utf-8")
    assert capture("pass") == 0
    assert CONFIG.read_text("utf-8") == USERS
    assert "called no operation" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../up", "Big", "class", "ops", "mul_sum", "taken"])
def test_new_refuses_and_leaves_all_as_it_was(name, capsys):
    Path("templates/taken").mkdir(parents=True)
    Path("templates/taken/notes").write_text("mine")
    before = sorted(Path().rglob("*"))
    assert kernfit("new", name) == 2
    assert name in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


def test_new_writes_beside_the_config_and_requests_one_variant():
    path = Path("sub/kernels.toml")
    path.parent.mkdir()
    path.write_text('families = ["mul_sum"]\n')
    assert kernfit("new", "affine", "--config", path) == 0
    files = sorted(it.name for it in Path("sub/templates/affine").iterdir())
    assert files == ["family.py", "kernels.py.jinja", "reference.py"]
    requested = [it.label for it in load_config(path).select() if not it.generic]
    assert requested == ["affine/fp32_cols256"]


def test_a_declaration_that_needs_an_op_says_so(capsys):
    CONFIG.write_text('families = ["mul_sum"]\n')
    assert kernfit("new", "affine") == 0
    path = Path("templates/affine/family.py")
    scalar = 'Scalar("scale", 1.0),'
    path.write_text(path.read_text().replace(scalar, scalar + 'Size("n", "more"),'))
    assert kernfit("gen") == 2
    assert "needs an op.py, as no input gives n" in capsys.readouterr().err
