"""A library's own method, calling drop-in functions in place of the library's."""

from types import FunctionType, ModuleType
from typing import Any


def rebound(method: Any, *modules: ModuleType, **others: Any) -> Any:
    """A copy of `method` in whose globals the names that these modules offer are theirs.

    `others` replace further globals.
    """
    scope = method.__globals__ | others
    del scope["__name__"]  # or torch.compile would look them up in that module
    for module in modules:
        scope |= {name: getattr(module, name) for name in module.__all__}
    copy = FunctionType(
        method.__code__, scope, None, method.__defaults__, method.__closure__
    )
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy
