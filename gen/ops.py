"""The operations, on the kernels that ship with kernfit."""

from kernfit.kernels.ops import *  # noqa: F403
from kernfit.kernels.ops import __all__ as __all__
