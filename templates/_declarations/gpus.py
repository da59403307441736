"""What heuristics know of a kind of GPU."""

from kernfit.spec import Knob

# These sum a product of 64 rows or more in 512 columns of a memory of its own.
TENSOR_MEMORY = Knob(
    "tensor_memory", "cuda_capability >= 100 and cuda_capability < 120"
)
