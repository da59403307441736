"""Runs plans on poisoned memory: on the GPU, or watched under the interpreter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernfit.harness.loading import Package
from kernfit.harness.sampling import poisoned

WHOLE = 2500  # the loads and stores of a launch that is interpreted whole
SAMPLE = 6


class _Enough(BaseException):
    """Ends a sampled launch. The interpreter wraps ordinary exceptions."""


class Runner:
    """A backend for `Steering`. It remembers the plan that it ran of one operation.

    Only that one may be sampled: a backward pass needs the forward one whole, or, if
    it reads none of its results (`alone`), needs it not to be interpreted at all.
    A `whole` one is not sampled either.
    """

    def __init__(
        self, package: Package, operation: str, alone: bool = False, whole: bool = False
    ) -> None:
        self.alone, self.whole = alone, whole
        self.package, self.prefix = package, f"{package.name}.{operation}."
        self.plan: Any = None
        self.plans: list[Any] = []
        self.ran = ""
        self.replay: Callable[[], None] = lambda: None  # on a GPU, the same launches
        self.sampled = False
        self.written: dict[int, Tensor] = {}  # by address, for partly computed results

    def __call__(self, plan: Any, device: torch.device) -> Any:
        launcher = None
        if device.type == "cuda":
            launcher = self.package.runtime("launcher").Launcher(plan, device)
        self.plans.append(plan)
        watched = plan.module.startswith(self.prefix)

        def run(
            tensors: Sequence[Tensor | None], pointers: list[int]
        ) -> list[Tensor | None]:
            results = [
                it
                and poisoned(math.prod(it.shape), it.dtype, device)
                .view(it.shape)
                .detach()
                for it in plan.results
            ]
            operands = [
                *tensors,
                *results,
                poisoned(plan.workspace, torch.uint8, device),
            ]

            def replay() -> None:
                if launcher:
                    launcher.replay(
                        [0 if it is None else it.data_ptr() for it in operands]
                    )

            if watched:
                self.plan, self.ran = plan, plan.module.removeprefix(self.prefix)
                self.replay = replay
            replay()
            if device.type == "cpu" and (watched or not self.alone):
                may_sample = watched and plan.slabs == 1 and not self.whole
                self._interpret(plan, operands, may_sample)
            return results

        return run

    def _interpret(
        self, plan: Any, operands: list[Tensor | None], may_sample: bool
    ) -> None:
        from kernfit.harness.gluon.primitives import fill
        from kernfit.harness.memory import Region, Watch
        from kernfit.harness.speedups.patches import speed_up_interpreter

        speed_up_interpreter()
        fill(self.package.runtime("gluon"))
        buffer_type = self.package.runtime("plan").Buffer
        resolve = self.package.runtime("interpreted").resolve
        inputs = len(plan.signature.inputs) + len(plan.signature.given)
        states = plan.signature.places(plan.signature.states)
        # A race on a state shows only if both of its programs run.
        may_sample &= all(operands[it] is None for it in states)
        regions: dict[Any, Region] = {}
        uses = []
        for launch in plan.launches:
            named = zip(launch.kernel.arg_names, launch.args, strict=True)
            buffers = {
                # The slabs of a tensor are one region.
                it if it.operand == len(operands) - 1 else replace(it, offset=0): name
                for name, it in named
                if isinstance(it, buffer_type)
            }
            for it, name in buffers.items():
                if it not in regions:
                    regions[it] = Region(
                        name,
                        resolve(it, operands),
                        it.operand >= inputs,
                        it.operand in states,
                    )
            uses.append(buffers)

        watch, whole, fresh = Watch(), True, set(regions)
        for index, (launch, buffers) in enumerate(
            zip(plan.launches, uses, strict=True)
        ):
            writes = {it for it in buffers if it.operand >= inputs} & fresh
            fresh -= writes
            later = {it for each in uses[index + 1 :] for it in each if it in buffers}
            needed = not may_sample or bool(writes & later)
            shared = [regions[it] for it in later]
            whole &= self._launch(
                watch, launch, operands, [regions[it] for it in buffers], needed, shared
            )

        writers = {it.operand: region.writers for it, region in regions.items()}
        self._check_written(plan, operands, writers, whole)

    def _check_written(
        self, plan: Any, operands: list[Tensor | None], writers: Any, whole: bool
    ) -> None:
        from kernfit.harness.memory import UNWRITTEN, MemoryFault

        inputs = len(plan.signature.inputs) + len(plan.signature.given)
        for operand, output in enumerate(plan.signature.outputs, inputs):
            result = operands[operand]
            if result is None or not result.numel():
                continue
            done = writers.get(operand, np.full(result.numel(), UNWRITTEN)) != UNWRITTEN
            if not (done.all() if whole else done.any()):
                missing = f"{(~done).sum()} of {done.size} elements"
                raise MemoryFault(f"{missing} of {output.name} were never written")
            if not whole:
                self.written[result.data_ptr()] = torch.from_numpy(done)

    def _launch(
        self,
        watch: Any,
        launch: Any,
        operands: Any,
        regions: Any,
        needed: bool,
        shared: Any,
    ) -> bool:
        """Run a spread of programs, then the rest if they are few or a later launch
        reads their results. Says whether all ran.

        `needed` is what the plan shows of that. The spread shows whether the launch also
        adds to one of the `shared` regions, which later launches use.
        """
        total, before = launch.programs, watch.accesses
        spread = sorted({round(i * (total - 1) / (SAMPLE - 1)) for i in range(SAMPLE)})
        order = [*spread, *(it for it in range(min(total, 10**6)) if it not in spread)]

        def choose(i: int) -> int:
            if (
                i == len(spread)
                and not needed
                and (watch.accesses - before) * total > WHOLE * i
                and not any(map(watch.wrote, shared))
            ):
                raise _Enough
            return order[i]

        try:
            with watch.launch(regions, total, choose):
                self.package.runtime("interpreted").interpret(launch, operands)
        except _Enough:
            self.sampled = True
            return False
        return True
