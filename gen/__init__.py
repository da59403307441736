"""kernfit writes Triton kernels cut to fit the tensors that a model passes."""
