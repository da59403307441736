"""Drop-in replacements for other libraries' functions."""

from kernfit.compat import causal_conv1d, fla, mamba

__all__ = ["causal_conv1d", "fla", "mamba"]
