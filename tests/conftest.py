"""Without a GPU, kernels run under Triton's interpreter."""

import gc
import inspect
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
if not GPU:
    from kernfit.harness.speedups.patches import speed_up_interpreter

    speed_up_interpreter()


def pytest_addoption(parser):
    families = sorted(it.parent.name for it in ROOT.glob("templates/*/family.py"))
    parser.addoption("--family", choices=families, help="only the tests that name it")


def names(item, family):
    """In its id or, unless that names another family, in its code."""
    if any(it.name in item.nodeid for it in ROOT.glob("templates/[a-z]*")):
        return family in item.nodeid
    return family in inspect.getsource(item.function)


def collect_seldom():
    """The interpreter makes many small objects, and each collection would walk all of torch."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_collection_finish():
    collect_seldom()


def pytest_collection_modifyitems(config, items):
    if family := config.getoption("family"):
        items[:] = [it for it in items if names(it, family)]
    for item in items:
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def copied_generics():
    """For tests of what surrounds the kernels: most of a small `gen` is its generic variants."""
    from generating import committed_generics

    with committed_generics():
        yield
