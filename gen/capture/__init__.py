"""From the calls that a script makes to entries of the config."""

from kernfit.moved import found_in

__getattr__ = found_in("kernfit.capture.command")
