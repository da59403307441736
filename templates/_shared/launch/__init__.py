"""From a variant's `launch` function to kernels on a GPU."""
