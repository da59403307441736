"""Without a GPU, kernels run under Triton's interpreter."""

import os
from pathlib import Path

import pytest

from kernfit.harness.workers import has_gpu

ROOT = Path(__file__).resolve().parent.parent
GPU = has_gpu()
DEVICE = "cuda" if GPU else "cpu"

# Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = "0" if GPU else "1"
for variable in ("KERNFIT_STRICT", "KERNFIT_CHECK", "KERNFIT_CAPTURE"):
    os.environ.pop(variable, None)


def pytest_collection_modifyitems(items):
    for item in items:
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
