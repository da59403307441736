"""What layers share."""

import operator
from typing import Any


def count(name: str, value: Any) -> int:
    """A layer's size, as a positive `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < 1:
        raise ValueError(f"{name} is {value}; expected at least 1")
    return operator.index(value)
