"""From a variant's `launch` function to kernels on a GPU."""

from ..supported import check

check()  # all that imports Triton comes through here
