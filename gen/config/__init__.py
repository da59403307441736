"""From `kernels.toml` to entries to variants, and their tuning records."""

from kernfit.moved import found_in

__getattr__ = found_in("kernfit.config.reader")
