"""Which generated package serves an engine. Every engine process imports this, so it is light."""

import importlib
import os
from types import ModuleType

VARIABLE = "KERNFIT_KERNELS"


def chosen_package() -> str:
    """Empty if kernfit was not asked for."""
    return os.environ.get(VARIABLE, "").strip()


def chosen_ops(*needed: str) -> ModuleType:
    """`needed` are the operations that the model calls."""
    name = chosen_package()
    try:
        ops = importlib.import_module(f"{name}.ops")
    except (ImportError, TypeError) as problem:
        raise ValueError(
            f"{VARIABLE} is {name!r}; expected kernfit, or a package that `kernfit gen` "
            f"wrote and Python can import ({problem})"
        ) from problem
    if missing := [it for it in needed if not hasattr(ops, it)]:
        raise ValueError(
            f"{VARIABLE} is {name!r}; expected a package with {missing[0]}, which the model needs"
        )
    return ops
