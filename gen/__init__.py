"""kernfit writes Triton kernels cut to fit the tensors that a model passes."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """These import torch, which generating must not."""
    if name in ("compat", "nn", "ops"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("accelerate", "register", "restore"):
        return getattr(importlib.import_module(f"{__name__}.kernels"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
