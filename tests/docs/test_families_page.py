"""The example of `add_parts` in docs/families.md sums columns."""

import re

import torch
from conftest import DEVICE, ROOT
from fitting import kernfit

from kernfit.harness.loading import load_package

DECLARATION = """
from kernfit.spec import Dtype, Family, Input, Output, Size

FAMILY = Family(
    doc="x.sum(0)",
    tolerance={"float32": 1e-5},
    declarations=[
        Dtype("dtype", "of both tensors", ("float32",)),
        Size("rows", "terms", samples=(3,)),
        Size("cols", "results", samples=(5,)),
        Input("x", "rows cols"),
        Output("y", "cols"),
    ],
)
"""


def test_adding_partial_sums(tmp_path, monkeypatch):
    page = (ROOT / "docs/families.md").read_text("utf-8")
    template = re.search(r"(?s)### Adding partial sums.*?```python\n(.*?)```", page)[1]
    folder = tmp_path / "templates/column_sum"
    folder.mkdir(parents=True)
    (folder / "family.py").write_text(DECLARATION)
    (folder / "kernels.py.jinja").write_text(template)
    (tmp_path / "kernels.toml").write_text('families = ["column_sum"]\n')
    monkeypatch.chdir(tmp_path)
    assert kernfit("gen") == 0

    ops = load_package(tmp_path / "generated").module("ops")
    x = torch.randint(-9, 10, (130, 37), device=DEVICE).float()
    assert torch.equal(ops.column_sum(x), x.sum(0))
