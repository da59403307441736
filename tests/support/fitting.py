"""What the tests of init, capture, new, tune and warmup share."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from conftest import ROOT

from kernfit import cli
from kernfit.harness.jobs import cached_config


def kernfit(*arguments):
    """The command's exit status, from a run in this process."""
    cached_config.cache_clear()
    with mock.patch.object(sys, "argv", ["kernfit", *map(str, arguments)]):
        with pytest.raises(SystemExit) as stop:
            cli.main()
    return stop.value.code


def python(*arguments, cwd, **environment):
    """The output of a fresh interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def examples(page):
    """The code blocks of a page under docs/ whose fence has a title, by that title."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return dict(re.findall(r'(?ms)^```\w+ title="(.+?)"\n(.*?)^```$', text))
