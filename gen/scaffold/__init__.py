"""Files to start from: a config, and a family."""

from kernfit.moved import found_in

__getattr__ = found_in("kernfit.scaffold.command")
