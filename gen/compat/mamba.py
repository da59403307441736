"""mamba-ssm's functions, on the kernels that ship with kernfit."""

from kernfit.kernels.compat.mamba import *  # noqa: F403
from kernfit.kernels.compat.mamba import __all__ as __all__
