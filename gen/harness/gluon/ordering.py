"""Which copies a partition can rely on. One that another has waited for may have landed by chance."""

from collections import Counter
from typing import Any

import numpy as np

from kernfit.harness.gluon.turns import ScheduleFault

# The phases that are known to have ended, by a barrier's address. `|` merges two.
Clock = Counter[int]


class Copies:
    """The last into each part of shared memory."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, int, int]] = {}

    def note(self, data: Any, barrier: int, phase: int) -> None:
        """It has landed once that barrier has ended so many phases."""
        self._last[data.ctypes.data] = data, barrier, phase

    def check(self, data: Any, reader: str, known: Clock) -> None:
        for target, barrier, phase in self._last.values():
            if known[barrier] < phase and np.shares_memory(data, target):
                raise ScheduleFault(f"{reader} reads a copy that it has not waited for")
