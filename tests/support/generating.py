"""A user's folder, for tests of the generator."""

import contextlib
import hashlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from conftest import ROOT

from kernfit import cli
from kernfit.config.reader import parse_config
from kernfit.emit import package
from kernfit.family.loading import BUILT_IN

ONLY = 'families = ["mul_sum"]\n'
ENTRY = '[[mul_sum]]\ndtype = "bf16"\nterms = 2\nrows = 1\ncols = 256\n'
VARIANT = "bf16_terms2_rows1_cols256"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def kernfit(*arguments):
    """Run the command in this process. What would be a traceback is raised."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["kernfit", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as end:
            status = int(end.code or 0)
    return Outcome(status, out.getvalue(), err.getvalue())


def python(*arguments, **options):
    """What a new interpreter prints. It must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def parsed(text):
    return parse_config(text, Path(__file__).with_name("kernels.toml"))


def requested(text):
    """The specialized variants of a config, in dispatch order."""
    return [it for it in parsed(text).select() if not it.generic]


def contents(folder):
    return {
        it.relative_to(folder).as_posix(): it.read_bytes()
        for it in sorted(folder.rglob("*"))
        if it.is_file() and "__pycache__" not in it.parts
    }


def replace_in(path, old, new):
    """Change the first `old` in a file, and give the number of its line."""
    before, found, after = path.read_text().partition(old)
    assert found, f"{old!r} is not in {path}"
    path.write_text(before + new + after)
    return before.count("\n") + 1


class Project:
    def __init__(self, folder, text=ONLY + ENTRY):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.config = folder, folder / "kernels.toml"
        self.out = folder / "generated"
        self.variant = self.out / "mul_sum" / f"{VARIANT}.py"
        self.configure(text)

    def configure(self, text):
        self.config.write_bytes(text if isinstance(text, bytes) else text.encode())

    def gen(self, *arguments):
        return kernfit("gen", "--config", self.config, *arguments)

    def generated(self):
        outcome = self.gen()
        assert outcome.status == 0, outcome.err
        return contents(self.out)

    def refusal(self, *arguments):
        """The one line that a failing `gen` prints."""
        status, out, err = self.gen(*arguments)
        assert (status, out) == (2, ""), err
        assert err.startswith("error: ") and err.count("\n") == 1, err
        return err

    def own_family(self, name="mul_sum"):
        """A copy of a built-in family, beside the config."""
        return shutil.copytree(
            BUILT_IN / name,
            self.folder / "templates" / name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )


def committed_generics():
    """Within this, a built-in family's generic variant is made once for all tests.

    Of a config, only its kin in the package change it. It is kept for as long as the committed ones stay the same, which
    `make check` holds to the templates.
    """
    render = package.render_variant
    committed = sorted(ROOT.glob("generated/*/generic.py"))
    digest = hashlib.sha256(b"".join(it.read_bytes() for it in committed)).hexdigest()
    folder = ROOT / ".pytest_cache" / "generics" / digest[:16]

    def recall_or_render(variant, knobs, said, kin):
        others, sources = (knobs, said, kin), [variant.source, *kin]
        if not variant.generic or any(it.folder.parent != BUILT_IN for it in sources):
            return render(variant, *others)
        path = folder / "+".join(it.name for it in sources)
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            new = path.with_suffix(f".{os.getpid()}")
            new.write_text(render(variant, *others), "utf-8")
            new.replace(path)
        return path.read_text("utf-8")

    return mock.patch.object(package, "render_variant", recall_or_render)
