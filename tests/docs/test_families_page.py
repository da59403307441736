"""The examples of `add_parts` and of a recurrence in docs/families.md do what it says."""

import re
import shutil

import torch
from conftest import DEVICE, ROOT
from fitting import kernfit

from kernfit.harness.loading import load_package
from kernfit.harness.sampling import relative_error
from kernfit.templates.gated_attention.reference import reference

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


def example(heading):
    page = (ROOT / "docs/families.md").read_text("utf-8")
    return re.search(rf"(?s)## {heading}.*?```python\n(.*?)```", page)[1]


def test_adding_partial_sums(tmp_path, monkeypatch):
    template = example("Adding partial sums")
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


def test_adding_a_recurrence(tmp_path, monkeypatch):
    own = tmp_path / "templates/_shared/kernels/recurrences/average"
    own.mkdir(parents=True)
    (own / "recurrence.py.jinja").write_text(example("Adding a recurrence"), "utf-8")
    name = "templates/gated_attention"
    family = shutil.copytree(ROOT / name, tmp_path / name)
    for path in [*family.glob("*.jinja"), family / "family.py"]:
        text = path.read_text("utf-8").replace("gated_attention/rec", "average/rec")
        text = text.replace("recurrences.GATED_ATTENTION", '"has_g weighs"')
        path.write_text(text, "utf-8")
    (tmp_path / "kernels.toml").write_text('families = ["gated_attention"]\n')
    monkeypatch.chdir(tmp_path)
    assert kernfit("gen") == 0

    def trained(function, dtype, length):
        torch.manual_seed(0)
        q, k, v = torch.randn(3, 1, length, 2, 16)
        leaves = [
            it.to(DEVICE, dtype).requires_grad_() for it in (q, k, v, -q[..., 0].abs())
        ]
        o, _ = function(*leaves)
        return o, *torch.autograd.grad(o.square().sum(), leaves)

    def average(q, k, v, g):
        return reference(q, k, v * (1 - g.exp())[..., None], g)

    ops = load_package(tmp_path / "generated").module("ops")
    for length in (3, 70):
        results = trained(ops.gated_attention, torch.float32, length)
        truths = trained(average, torch.float64, length)
        assert max(map(relative_error, results, truths)) < 1e-4
