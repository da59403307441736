"""`examples/finetune.py` learns, step for step as the stock model does."""

import re
import runpy
import sys

import pytest
from conftest import GPU, ROOT
from tiny_models import stock

SCRIPT = str(ROOT / "examples/finetune.py")


def test_the_loss_falls_as_the_stock_models_does(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps", "6", *options])
        runpy.run_path(SCRIPT, run_name="__main__")
        out = capsys.readouterr().out
        return [float(it) for it in re.findall(r"loss (\S+)", out)], out

    stock("qwen3_5")  # which puts that architecture on transformers' PyTorch path
    losses, text = run()
    assert losses == pytest.approx(run("--stock")[0], rel=1e-2 if GPU else 1e-3)
    assert losses[-1] < 0.95 * losses[0] and "\nA kernel" in text
