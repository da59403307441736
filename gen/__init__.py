"""kernfit writes Triton kernels cut to fit the tensors that a model passes."""

import sys

from kernfit import moved

sys.meta_path.append(moved.Finder())
