"""The partitions of one program, which take turns: each runs until it waits or signals."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class ScheduleFault(Exception):
    pass


class _Abandoned(BaseException):
    """Ends a partition after another has failed. The interpreter wraps ordinary exceptions."""


@dataclass(eq=False)
class Partition:
    name: str
    may_go_on: Callable[[], bool] = lambda: True
    baton: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    known: Counter[int] = field(default_factory=Counter)  # see ordering.py
    # What it has started and not yet waited for, oldest first.
    products: deque[Callable[[], None]] = field(default_factory=deque)
    copies: deque[Callable[[], None]] = field(default_factory=deque)
    targets: list[Any] = field(default_factory=list)  # of those copies
    groups: deque[Callable[[], None]] = field(default_factory=deque)  # of copies
    stores: deque[Callable[[], None]] = field(default_factory=deque)


class Turns:
    """Only the first of `live` runs."""

    def __init__(self) -> None:
        self.live = deque([Partition("the kernel")])
        self.fault: BaseException | None = None
        self._ended: Counter[int] = Counter()

    @property
    def current(self) -> Partition:
        return self.live[0]

    def pause(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        """Lets every other partition run that can, and goes on once this one may."""
        own = self.current
        own.may_go_on = may_go_on
        self.live.rotate(-1)
        self._hand_over()
        self._take(own)

    def run(self, partitions: Sequence[tuple[Any, Sequence[Any]]]) -> None:
        """Until all have ended."""
        own, threads = self.current, []
        for function, arguments in partitions:
            self.live.append(it := Partition(function.fn.__name__, known=+own.known))
            threads.append(
                threading.Thread(target=self._serve, args=(it, function, arguments))
            )
            threads[-1].start()
        try:
            self.pause(lambda: list(self.live) == [own])
            own.known |= self._ended
        finally:
            for thread in threads:
                thread.join()

    def _serve(self, own: Partition, function: Any, arguments: Sequence[Any]) -> None:
        try:
            self._take(own)
            with np.errstate(all="ignore"):
                function(*arguments)
            if own.stores:
                raise ScheduleFault(f"{own.name} ends before its stores")
            self.live.popleft()
            self._ended |= own.known
            self._hand_over()
        except _Abandoned:
            pass
        except BaseException as fault:
            self._fail(fault)

    def _hand_over(self) -> None:
        for _ in range(len(self.live)):
            if self.current.may_go_on():
                self.current.baton.release()
                return
            self.live.rotate(-1)
        waiting = ", ".join(sorted(it.name for it in self.live))
        self._fail(ScheduleFault(f"a deadlock: all wait of {waiting}"))

    def _fail(self, fault: BaseException) -> None:
        self.fault = self.fault or fault
        for it in self.live:
            it.baton.release()

    def _take(self, own: Partition) -> None:
        own.baton.acquire()
        if self.fault:
            raise self.fault if own.name == "the kernel" else _Abandoned
