"""Drop-in replacements for other libraries' functions."""

from kernfit.compat import fla

__all__ = ["fla"]
