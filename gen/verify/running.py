"""Runs plans on poisoned memory: on the GPU, or watched under the interpreter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernfit.loading import Package
from kernfit.sampling import poisoned

WHOLE = 2500  # the loads and stores of a launch that is interpreted whole
SAMPLE = 6


class _Enough(BaseException):
    """Ends a sampled launch. The interpreter wraps ordinary exceptions."""


class Runner:
    """A backend for `Steering`, which remembers what it ran."""

    def __init__(self, package: Package) -> None:
        self.package = package
        self.modules: list[str] = []
        self.sampled: set[str] = set()
        self.written: dict[int, Tensor] = {}  # by address, for partly computed results

    def __call__(self, plan: Any, device: torch.device) -> Any:
        interpreted = self.package.runtime("card").INTERPRETED
        launcher = (
            None
            if interpreted
            else self.package.runtime("launcher").Launcher(plan, device)
        )

        def run(
            tensors: Sequence[Tensor | None], pointers: list[int]
        ) -> list[Tensor | None]:
            self.modules.append(plan.module.removeprefix(f"{self.package.name}."))
            results = [
                it and poisoned(math.prod(it.shape), it.dtype, device).view(it.shape)
                for it in plan.results
            ]
            slots = [*tensors, *results, poisoned(plan.workspace, torch.uint8, device)]
            if launcher:
                launcher.replay([0 if it is None else it.data_ptr() for it in slots])
            else:
                self._interpret(plan, slots)
            return results

        return run

    def _interpret(self, plan: Any, slots: list[Tensor | None]) -> None:
        from kernfit.verify.memory import UNWRITTEN, MemoryFault, Region, Watch

        buffer_type = self.package.runtime("plan").Buffer
        resolve = self.package.runtime("interpreted").resolve
        inputs = len(plan.signature.inputs)
        regions: dict[Any, Region] = {}
        uses = []
        for launch in plan.launches:
            named = zip(launch.kernel.arg_names, launch.args, strict=True)
            buffers = {it: name for name, it in named if isinstance(it, buffer_type)}
            for it, name in buffers.items():
                if it not in regions:
                    regions[it] = Region(name, resolve(it, slots), it.slot >= inputs)
            uses.append(buffers)

        watch, whole, fresh = Watch(), True, set(regions)
        for index, (launch, buffers) in enumerate(
            zip(plan.launches, uses, strict=True)
        ):
            writes = {it for it in buffers if it.slot >= inputs} & fresh
            fresh -= writes
            needed = any(writes & later.keys() for later in uses[index + 1 :])
            whole &= self._launch(
                watch, launch, slots, [regions[it] for it in buffers], needed
            )

        writers = {it.slot: region.writers for it, region in regions.items()}
        for slot, output in enumerate(plan.signature.outputs, inputs):
            result = slots[slot]
            if result is None or not result.numel():
                continue
            done = writers.get(slot, np.full(result.numel(), UNWRITTEN)) != UNWRITTEN
            if not (done.all() if whole else done.any()):
                missing = f"{(~done).sum()} of {done.size} elements"
                raise MemoryFault(f"{missing} of {output.name} were never written")
            if not whole:
                self.written[result.data_ptr()] = torch.from_numpy(done)

    def _launch(
        self, watch: Any, launch: Any, slots: Any, regions: Any, needed: bool
    ) -> bool:
        """Run a spread of programs, then the rest if they are few or a later launch
        reads their results. Says whether all ran."""
        total, before = launch.programs, watch.accesses
        spread = sorted({round(i * (total - 1) / (SAMPLE - 1)) for i in range(SAMPLE)})
        order = [*spread, *(it for it in range(min(total, 10**6)) if it not in spread)]

        def choose(i: int) -> int:
            if (
                i == len(spread)
                and not needed
                and (watch.accesses - before) * total > WHOLE * i
            ):
                raise _Enough
            return order[i]

        try:
            with watch.launch(regions, total, choose):
                self.package.runtime("interpreted").interpret(launch, slots)
        except _Enough:
            self.sampled.add(launch.kernel.fn.__name__)
            return False
        return True
