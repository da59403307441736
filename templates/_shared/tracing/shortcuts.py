"""The results of a slow function of some integers, for integers that it has not seen."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from .integers import Trace, Untraceable
from .writing import Program, written

# A trace costs several calls of the function, so further ones are earned by use.
FREE_TRACES, USES_FOR_A_TRACE, MOST_TRACES = 48, 2, 1024
# The function has just succeeded on plain integers, so these can only mean that it does
# something that a stand-in lacks. The last two are how Python and torch say so.
_UNSUPPORTED = Untraceable, TypeError, AttributeError


@dataclass(slots=True)
class _Path:
    """One way through the function. `forks` are those that leave it at a condition."""

    program: Program
    conditions: list[str]
    forks: dict[int, "_Path"] = field(default_factory=dict)


class Shortcuts:
    """Only the integers that have differed from the `first` ones are traced.

    Any thread may `find`, and one at a time may `learn`.
    """

    def __init__(self, first: Sequence[int]) -> None:
        self.first, self.traces, self.uses = first, 0, 0
        self.names: dict[str, str] = {}
        self._start([True] * len(first))

    def _start(self, steady: list[bool]) -> None:
        paths: dict[int, _Path] = {}
        self.known = steady, tuple(compress(self.first, steady)), paths

    def find(self, numbers: Sequence[int]) -> Any:
        """The function's result, which is no `int`, or None."""
        steady, values, forks = self.known
        if tuple(compress(numbers, steady)) != values:
            return None
        path = forks.get(0)
        while path is not None:
            if type(found := path.program(numbers)) is not int:
                self.uses += 1
                return found
            path = path.forks.get(found)
        return None

    def learn(
        self, function: Callable[[list[Any]], Any], numbers: Sequence[int], result: Any
    ) -> None:
        """`result` is what the function gave for these numbers.

        A function that cannot be traced gets no shortcut. Any other error is raised.
        """
        if self.traces >= min(FREE_TRACES + self.uses // USES_FOR_A_TRACE, MOST_TRACES):
            return
        self.traces += 1
        same = map(operator.eq, numbers, self.first)
        if (steady := list(map(operator.and_, same, self.known[0]))) != self.known[0]:
            self._start(steady)
        forks, index, granted = self.known[2], 0, set[str]()
        while (path := forks.get(index)) is not None:
            forks, index = path.forks, path.program(numbers)
            if type(index) is not int:
                return  # another thread was first
            granted.update(path.conditions[:index])
        trace = Trace(self.names)
        integers = [
            value if fixed else trace.number(value, f"numbers[{at}]")
            for at, (value, fixed) in enumerate(zip(numbers, steady, strict=True))
        ]
        try:
            traced = function(integers)
        except _UNSUPPORTED:
            return
        # A chain of arithmetic that is longer than Python's stack cannot be written.
        with contextlib.suppress(Untraceable, RecursionError):
            forks[index] = _Path(*written(trace, traced, result, granted))
