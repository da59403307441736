"""A pool of fresh processes that outlives a worker's crash or hang.

Interpreting and compiling do not mix in one process, and a faulty kernel can take its
process or its CUDA context down, so kernels are only ever run in these.
"""

import importlib
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

from kernfit.errors import UserError
from kernfit.processes import end_with_parent
from kernfit.templates._shared import supported

Job = TypeVar("Job")
TRUE = ("1", "true", "on", "y", "yes")  # as Triton reads its variables


@dataclass(frozen=True)
class Crash:
    reason: str


def _serve(pipe: Connection, interpret: bool) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.pop("KERNFIT_STRICT", None)
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    importlib.import_module("torch")  # before the first job, where there is time
    while True:
        try:
            function, job = pipe.recv()
            pipe.send(function(job))
        except EOFError:
            return
        except Exception as problem:
            lines = traceback.format_exception_only(problem)
            reason = str(problem) if isinstance(problem, UserError) else "".join(lines)
            pipe.send(Crash(reason.strip()))
            return


class _Worker:
    def __init__(self, interpret: bool) -> None:
        if problem := supported.missing():
            raise UserError(problem)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, interpret), daemon=True
        )
        self.process.start()
        theirs.close()
        self.job: Any = None
        self.deadline = 0.0

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Pool:
    def __init__(self, size: int, interpret: bool = False) -> None:
        self.size, self.interpret = size, interpret
        self.idle: list[_Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self.idle:
            self.idle.pop().stop()

    def warm(self) -> None:
        """Start all workers now."""
        self.idle += [
            _Worker(self.interpret) for _ in range(self.size - len(self.idle))
        ]

    def map(
        self,
        function: Callable[[Job], Any],
        jobs: Iterable[Job],
        timeout: float = 1800,
        end: float = math.inf,
    ) -> Iterator[tuple[Job, Any]]:
        """Each job with its result or a `Crash`, as they finish, until the clock is at `end`."""
        waiting, busy = deque(jobs), list[_Worker]()
        try:
            while (waiting or busy) and time.monotonic() < end:
                while waiting and len(busy) < self.size:
                    worker = self.idle.pop() if self.idle else _Worker(self.interpret)
                    worker.job, worker.deadline = (
                        waiting.popleft(),
                        time.monotonic() + timeout,
                    )
                    worker.pipe.send((function, worker.job))
                    busy.append(worker)
                soonest = min(end, *(it.deadline for it in busy)) - time.monotonic()
                ready = wait([it.pipe for it in busy], max(soonest, 0))
                for worker in list(busy):
                    if worker.pipe in ready or time.monotonic() >= worker.deadline:
                        busy.remove(worker)
                        yield worker.job, self._collect(
                            worker, worker.pipe in ready, timeout
                        )
        finally:
            for worker in busy:
                worker.stop()

    def _collect(self, worker: _Worker, ready: bool, timeout: float) -> Any:
        try:
            result = (
                worker.pipe.recv() if ready else Crash(f"no answer in {timeout:.0f} s")
            )
        except (EOFError, OSError):
            worker.process.join(5)
            result = Crash(f"its process died with status {worker.process.exitcode}")
        if isinstance(result, Crash):
            worker.stop()
        else:
            self.idle.append(worker)
        return result


def has_gpu() -> bool:
    if os.environ.get("TRITON_INTERPRET", "0").lower() in TRUE:
        return False
    import torch

    return torch.cuda.is_available()


def require_gpu(command: str) -> None:
    if not has_gpu():
        raise UserError(
            f"`kernfit {command}` needs a GPU, and there is none (or TRITON_INTERPRET is set)"
        )
