"""`examples/train.py` learns, step for step as it does on the PyTorch references."""

import re
import runpy
import sys

import pytest
from conftest import ROOT
from torch_calls import TRUTH

SCRIPT = str(ROOT / "examples/train.py")
TINY = "--steps 9 --batch 1 --length 128 --width 8 --heads 1".split()


def test_the_loss_falls_as_the_references_does(monkeypatch, capsys):
    def losses():
        runpy.run_path(SCRIPT, run_name="__main__")
        return [float(it) for it in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    monkeypatch.setattr(sys, "argv", [SCRIPT, *TINY])
    ours = losses()
    monkeypatch.setattr("kernfit.ops.linear_attention", TRUTH.linear_attention)
    for name in ("diag_ssm", "sketched_linear"):
        monkeypatch.setattr(f"kernfit.kernels.{name}.nn.{name}", getattr(TRUTH, name))
    assert ours == pytest.approx(losses(), rel=1e-2)
    assert ours[-1] < 0.8 * ours[0]
