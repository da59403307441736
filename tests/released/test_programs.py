"""Programs that were written for version 0.1.0 find their names and their checkpoints."""

import importlib
from pathlib import Path

import pytest
import torch
from conftest import DEVICE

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


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_gives_what_it_gave(name):
    saved = torch.load(STORED / "checkpoints.pt", DEVICE)[name]
    layer = getattr(nn, name)(*LAYERS[name], device=DEVICE)
    layer.load_state_dict(saved["state"])
    whole = torch.load(STORED / "pickled_layers.pt", DEVICE, weights_only=False)[name]
    for it in (layer, whole):
        assert (it(saved["x"]) - saved["y"]).norm() <= 2e-5 * saved["y"].norm()
