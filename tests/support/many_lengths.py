"""A script that calls each variant at random batches and lengths, for an H100 that is not
there, and holds every launch against a fresh plan's. Nothing is compiled or run.

It prints as JSON, for each operation, its calls and how many of them were planned.
"""

import collections
import contextlib
import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import torch

from kernfit.config.reader import load_config
from kernfit.harness.cases import STYLES, typical_case
from kernfit.harness.loading import load_package
from kernfit.harness.trial import Trial
from kernfit.spec import Size
from kernfit.templates._shared.journal import MANY

GPU, STREAM = torch.device("cuda", 0), 77
ADDRESSES = [(1 + it) << 48 for it in range(64)]


def install(package):
    dispatch, launcher = package.runtime("dispatcher"), package.runtime("launcher")
    Buffer, identity = package.runtime("plan").Buffer, launcher.identity
    h100 = package.runtime("gpu").Gpu("sm_90", 132, 227 * 1024)
    launched, counts = [], collections.defaultdict(lambda: [0, 0])

    def load(launch, _):
        kernel = identity(launch)
        return lambda *args: launched.append(args), None, [0, 1, 1, 0, kernel]

    def expected(launch):
        args = [
            ADDRESSES[it.operand] + it.offset if type(it) is Buffer else it
            for it in launch.args
        ]
        return launch.programs, 1, 1, STREAM, identity(launch), *args

    def checked(self, tensors, options, found=None):
        launched.clear()
        results, facts = dispatched(self, tensors, options, found)
        call = self.inspect(self.readable(tensors), options)
        plan = self.choose(call, None, lambda plan, _: plan).run
        assert dict(facts) == call.facts, (self.name, call.facts)
        assert [None if it is None else (it.shape, it.dtype) for it in results] == [
            *call.results
        ]
        assert workspaces[-1] == plan.workspace, (self.name, call.facts)
        wanted = list(map(expected, plan.launches))
        # As text too, where 1 is not True.
        assert (launched, repr(launched)) == (wanted, repr(wanted)), self.name
        counts[self.name][0] += 1
        return results, facts

    def replay(self, _):
        workspaces.append(self.layouts[-1][0][0] if self.layouts[-1] else 0)
        replayed(self, ADDRESSES)

    def decide(self, *args):
        counts[self.name][1] += 1
        return decided(self, *args)

    dispatch.refuse_overlaps = lambda *_: None  # meta tensors all start at address 0
    workspaces, Dispatcher = [], dispatch.Dispatcher
    dispatched, Dispatcher.__call__ = Dispatcher.__call__, checked
    decided, Dispatcher._decide = Dispatcher._decide, decide
    replayed, launcher.Launcher.replay = launcher.Launcher.replay, replay
    dispatch.gpu_of, dispatch.common_device = lambda _: h100, lambda *_: GPU
    launcher._load, launcher.load_ahead = load, lambda *_: None
    launcher.current_device, launcher.current_stream = lambda: 0, lambda _: STREAM
    launcher.empty_on_gpu = lambda shape, _, dtype: torch.empty(
        shape, dtype=dtype, device="meta"
    )
    torch.cuda.device = contextlib.nullcontext
    return counts


def main(config, calls, every):
    config, chance = load_config(Path(config)), random.Random(0)
    package = load_package(config.out)
    counts, taken = install(package), collections.Counter()
    for variant in sorted(config.select(), key=lambda it: not it.generic):
        source, assumed = variant.source, variant.assumptions
        taken[source.name] += 1
        if (taken[source.name] - 1) % int(every):
            continue
        varying = [it for it in source.spec.all(Size) if it.varies]
        *others, length = [it.name for it in sorted(varying, key=lambda it: it.typical)]
        style = chance.choice(STYLES)
        for index in range(int(calls)):
            # The batch changes less often. At the most, offsets need 64 bits.
            if not index % 50:
                sizes = {it: int(2 ** chance.uniform(0, 3)) for it in others}
                if "prefills" in sizes:
                    sizes["prefills"] %= MANY + 1
            sizes[length] = int(2 ** chance.uniform(0, 18))
            case = replace(typical_case(source.spec, assumed, sizes), style=style)
            trial = Trial(package, source, assumed, case, "meta")
            trial.evaluate(trial.function, trial.arguments)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
