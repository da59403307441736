"""FLA's functions, on the kernels that ship with kernfit."""

from kernfit.kernels.compat.fla import *  # noqa: F403
from kernfit.kernels.compat.fla import __all__ as __all__
