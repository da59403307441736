"""A script that compiles for GPUs that are not there, and prints what it saw as JSON.

It runs in a process of its own, as interpreting and compiling do not mix.
"""

import contextlib
import dataclasses
import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernfit.config.reader import load_config
from kernfit.harness.cases import typical_case
from kernfit.harness.loading import load_package
from kernfit.harness.trial import Trial

# The architecture, shared memory and SMs of cuda:0 and cuda:1.
GPUS = [(90, 227 * 1024, 132), (89, 99 * 1024, 128)]


class Driver:
    """Triton's driver and torch's current device, for two GPUs. Nothing is run."""

    def __init__(self):
        self.utils, self.local = self, threading.local()
        self.loads, self.loaders, self.launches = [], [], []

    @property
    def current(self):
        return getattr(self.local, "index", 0)

    @contextlib.contextmanager
    def device(self, device):
        before, self.local.index = self.current, getattr(device, "index", device)
        try:
            yield
        finally:
            self.local.index = before

    def get_current_device(self):
        return self.current

    def get_current_stream(self, index):
        return 100 + index

    def get_current_target(self):
        return GPUTarget("cuda", GPUS[self.current][0], 32)

    def get_device_properties(self, index):
        _, shared, sms = GPUS[index]
        return {"max_shared_mem": shared, "multiprocessor_count": sms}

    def load_binary(self, *args):
        self.loads.append([self.current, args[-1]])
        self.loaders.append(threading.current_thread().name)
        return 1, 2, 3, 0, int(os.environ.get("MOST_THREADS", 1024))

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, *_):
            self.launches.append(
                dict(
                    device=self.current,
                    stream=stream,
                    architecture=metadata.target.arch,
                    shared=metadata.shared,
                    stages=metadata.num_stages,
                )
            )

        return launch


DRIVER = Driver()


def on_cpu(shape, strides, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    assert tensor.stride() == strides
    DRIVER.allocations.append(DRIVER.current)
    return tensor


def observe(config, family, given, index):
    """One call on `cuda:index`, while `cuda:0` is current."""
    package = load_package(config.out)
    source = next(it for it in config.sources if it.name == family)
    case = typical_case(source.spec, {}, given)
    trial = Trial(package, source, {}, case, "meta")
    dispatcher, call = package.runtime("explain").call_of(
        trial.function, **trial.arguments
    )
    call = dataclasses.replace(call, device=torch.device("cuda", index))
    DRIVER.loads, DRIVER.loaders, DRIVER.launches, DRIVER.allocations = [], [], [], []
    decision = dispatcher.choose(call, None)
    count = len(dispatcher.signature.inputs)
    with mock.patch.object(package.runtime("launcher"), "empty_on_gpu", on_cpu):
        decision.run([None] * count, [0] * count)
    return dict(
        variant=decision.variant.name,
        explained=str(dispatcher.explain(call)),
        loads=DRIVER.loads,
        loaders=DRIVER.loaders,
        launches=DRIVER.launches,
        allocations=DRIVER.allocations,
        current=DRIVER.current,
    )


def install():
    triton.runtime.driver.set_active(DRIVER)
    torch.cuda.device = DRIVER.device
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = torch._C._cuda_getDevice = DRIVER.get_current_device
    torch._C._cuda_getCurrentRawStream = DRIVER.get_current_stream


if __name__ == "__main__":
    install()
    loaded = load_config(Path(sys.argv[1]))
    print(json.dumps([observe(loaded, *it) for it in json.loads(sys.argv[2])]))
