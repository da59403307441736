"""Programs that were written for version 0.1.0 find their operations and checkpoints."""

from pathlib import Path

import pytest
import torch
from conftest import DEVICE
from generating import python

from kernfit import nn

STORED = Path(__file__).with_name("stored")
LAYERS = {"SKLinear": (6, 5, 2, 3), "S4D": (3, 4)}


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
