"""Programs that were written for version 0.1.0 find their names and their checkpoints."""

import importlib
from pathlib import Path

import pytest
import torch
from conftest import DEVICE
from generating import python

import kernfit
from kernfit import nn

STORED = Path(__file__).with_name("stored")
# A line for each module: the public names that it defined.
NAMES = dict(it.split(":") for it in (STORED / "names.txt").read_text().splitlines())
LAYERS = {"SKLinear": (6, 5, 2, 3), "S4D": (3, 4)}


@pytest.mark.host
@pytest.mark.parametrize("name", NAMES)
def test_a_module_has_its_names(name):
    module = importlib.import_module(name)
    assert [it for it in NAMES[name].split() if not hasattr(module, it)] == []
    reached = kernfit
    for part in name.split(".")[1:]:
        reached = getattr(reached, part)
    assert reached is module


@pytest.mark.host
def test_a_module_can_be_the_first_that_a_program_imports():
    script = """
import importlib, pkgutil, sys
for package in ("kernfit.capture", "kernfit.config", "kernfit.scaffold"):
    for it in pkgutil.iter_modules(importlib.import_module(package).__path__):
        for name in [name for name in sys.modules if name.startswith("kernfit.")]:
            del sys.modules[name]
        print(importlib.import_module(f"{package}.{it.name}").__name__)
"""
    assert "kernfit.capture.kinds" in python("-c", script).split()


@pytest.mark.host
def test_the_operations_are_attributes_that_import_torch_when_used():
    script = """
import sys, kernfit
print("torch" in sys.modules, hasattr(kernfit, "op"))
print(kernfit.ops.ssd.__name__, kernfit.nn.S4D.__name__, kernfit.compat.__name__)
"""
    assert python("-c", script) == "False False\nssd S4D kernfit.compat\n"


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_gives_what_it_gave(name):
    saved = torch.load(STORED / "checkpoints.pt", DEVICE)[name]
    layer = getattr(nn, name)(*LAYERS[name], device=DEVICE)
    layer.load_state_dict(saved["state"])
    whole = torch.load(STORED / "pickled_layers.pt", DEVICE, weights_only=False)[name]
    for it in (layer, whole):
        assert (it(saved["x"]) - saved["y"]).norm() <= 2e-5 * saved["y"].norm()
