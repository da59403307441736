"""The examples of docs/config.md do what they say."""

import re

import pytest
from conftest import ROOT
from generating import parsed

from kernfit.config.entries import SWITCHES
from kernfit.config.reader import SETTINGS
from kernfit.config.targets import TARGETS
from kernfit.emit.render import render_variant
from kernfit.errors import UserError

pytestmark = pytest.mark.host

PAGE = (ROOT / "docs/config.md").read_text("utf-8")
EXAMPLES = re.findall(r"```toml\n(.*?)```", PAGE, re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(example):
    def claims(verb):
        return re.findall(rf"^# {verb} (.*)", example, re.M)

    if claims("fails"):
        with pytest.raises(UserError, match=re.escape(claims("fails")[0])):
            parsed(example)
        return
    config = parsed(example)
    variants = [it for it in config.select() if not it.generic]
    assert [it.label for it in variants] == claims("gives")
    assert [it.rpartition(": ")[2] for it in config.warnings] == claims("warns")
    for variant in variants:
        assert "@triton.jit" in render_variant(variant)


def test_every_setting_and_target_is_described():
    for name in (*SETTINGS, *SWITCHES, *TARGETS):
        assert re.search(rf"`{name}\b", PAGE), name
