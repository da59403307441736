"""Times the variants of a package beside the generic one and PyTorch."""
