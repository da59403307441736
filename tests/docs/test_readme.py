"""The README quotes the template and the generated file as they are."""

import re

import pytest
from conftest import ROOT

pytestmark = pytest.mark.host
README = (ROOT / "README.md").read_text("utf-8")


def test_the_quoted_lines_exist():
    section = README.partition("## A template")[2].partition("\n## ")[0]
    template, output = re.findall(r"(?s)```python\n(.*?)```", section)
    files = (ROOT / "templates/mul_sum").glob("*.jinja")
    source = "".join(it.read_text("utf-8") for it in files)
    for part in template.split("...\n"):
        assert part in source
    variant = "generated/mul_sum/bf16_terms2_rows256_cols256_x1_per_row.py"
    assert output in (ROOT / variant).read_text("utf-8")


def test_every_page_is_linked_and_every_link_exists():
    links = set(re.findall(r"\]\((docs/[\w.]+)\)", README))
    assert links == {f"docs/{it.name}" for it in (ROOT / "docs").iterdir()}
