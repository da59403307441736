"""causal-conv1d's functions, on the kernels that ship with kernfit."""

from kernfit.kernels.compat.causal_conv1d import *  # noqa: F403
from kernfit.kernels.compat.causal_conv1d import __all__ as __all__
