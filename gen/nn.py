"""Layers, on the kernels that ship with kernfit."""

from kernfit.kernels.nn import *  # noqa: F403
from kernfit.kernels.nn import __all__ as __all__
