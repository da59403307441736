"""A script that launches kernels through a stand-in for `libcuda`, as kernfit does and as
Triton does, and prints as JSON what the driver was given. Nothing is run.

`build` makes that library, which must be on `LD_LIBRARY_PATH` when the script starts.
"""

import ctypes
import dataclasses
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

SOURCE = """
#include <stdint.h>
typedef struct { unsigned sizes[7]; void *stream, *attributes; unsigned count; } Config;
void (*seen)(Config *, void *, void **);
static uintptr_t loaded;

int cuLaunchKernelEx(Config *config, void *function, void **parameters, void **extra) {
    seen(config, function, parameters);
    return 0;
}
int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b,
                   unsigned c, unsigned shared, void *stream, void **parameters, void **extra) {
    Config config = {{x, y, z, a, b, c, shared}, stream, 0, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}
int cuCtxGetCurrent(uintptr_t *context) { *context = 1; return 0; }
int cuModuleGetFunction(uintptr_t *function) { *function = ++loaded; return 0; }
int cuPointerGetAttribute(uint64_t *value, int name, uint64_t pointer) { *value = pointer; return 0; }
/* 16 is the count of SMs, 0 the most threads, and the others may as well be large. */
int cuDeviceGetAttribute(int *value, int name) { *value = name == 16 ? 132 : 232448; return 0; }
int cuFuncGetAttribute(int *value, int name) { *value = name ? 0 : 1024; return 0; }
"""
WORD = {"8": 1, "16": 2, "32": 4, "64": 8}
STREAM = 77


def build(folder):
    """Every other function that Triton names succeeds, and does nothing."""
    import triton

    backend = Path(triton.__file__).parent / "backends/nvidia"
    text = "".join(it.read_text() for it in backend.glob("driver.*"))
    names = set(re.findall(r"\bcu[A-Z]\w+", text))
    names |= {f"{it}_v2" for it in names}
    others = sorted(names - set(re.findall(r"int (cu\w+)", SOURCE)))
    source = SOURCE + "".join(f"int {it}() {{ return 0; }}\n" for it in others)
    flags = [
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        folder / "libcuda.so.1",
    ]
    subprocess.run(["cc", *flags, "-xc", "-"], input=source, text=True, check=True)


class Attribute(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_int),
        ("_", ctypes.c_int),
        ("value", ctypes.c_int * 16),
    ]


class Config(ctypes.Structure):
    _fields_ = [
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("count", ctypes.c_uint),
    ]


class Recorder:
    CLUSTER = 4  # the one attribute of three numbers

    def __init__(self):
        self.launches, self.widths = [], []
        pointer = ctypes.c_void_p
        kind = ctypes.CFUNCTYPE(
            None, ctypes.POINTER(Config), pointer, ctypes.POINTER(pointer)
        )
        self.callback = kind(self.note)
        self.library = ctypes.CDLL("libcuda.so.1")
        pointer.in_dll(self.library, "seen").value = ctypes.cast(
            self.callback, pointer
        ).value

    def note(self, config, function, parameters):
        config = config.contents
        attributes = [
            [it.name, *it.value[: 3 if it.name == self.CLUSTER else 1]]
            for it in config.attributes[: config.count]
        ]
        values = [
            ctypes.string_at(parameters[at], n).hex()
            for at, n in enumerate(self.widths)
        ]
        self.launches.append(
            [list(config.sizes), config.stream, attributes, function, values]
        )

    def of(self, launch, compiled):
        """What one launch of this kernel gives the driver."""
        head = re.search(r"(?s)\.entry \w+\((.*?)\)", compiled.asm["ptx"])[1]
        self.widths = [WORD[it] for it in re.findall(r"\.param \.[a-z](\d+)", head)]
        launch()
        return self.launches.pop()


class Scratch:
    """Its address tells its size."""

    alive, most = weakref.WeakSet(), 0

    def __init__(self, size, *_):
        self.size = size
        Scratch.alive.add(self)
        Scratch.most = len(Scratch.alive)

    def data_ptr(self):
        return (1 << 40) + self.size


def compare(recorder, config, family, given):
    """For each launch of a typical call: ours, ours under a profiler's hook, and Triton's."""
    import torch
    import triton

    from kernfit.harness.cases import typical_case
    from kernfit.harness.loading import load_package
    from kernfit.harness.trial import Trial

    package = load_package(config.out)
    source = next(it for it in config.sources if it.name == family)
    trial = Trial(package, source, {}, typical_case(source.spec, {}, given), "meta")
    dispatcher, call = package.runtime("explain").call_of(
        trial.function, **trial.arguments
    )
    call = dataclasses.replace(call, device=torch.device("cuda", 0))
    launcher = dispatcher.choose(call, None).run
    pointers = [(1 + it) << 32 for it in range(40)]

    triton.set_allocator(Scratch)
    package.runtime("private_triton")._allocate = Scratch

    def real(arg):
        if not isinstance(arg, package.runtime("plan").Buffer):
            return arg
        address = pointers[arg.operand] + arg.offset
        return SimpleNamespace(dtype=arg.dtype, data_ptr=lambda: address)

    for launch, step in zip(launcher.plan.launches, list(launcher.steps), strict=True):
        launcher.steps, exits = [step], []
        options = dict(launch.options)
        options.setdefault("num_stages", 3)  # Triton's default, which we spell out
        compiled = launch.kernel.warmup(*launch.args, grid=(1,), **options)

        def theirs(launch=launch, options=options):
            launch.kernel[(launch.programs,)](*map(real, launch.args), **options)

        ours = recorder.of(lambda: launcher.replay(pointers), compiled)
        triton.knobs.runtime.launch_exit_hook.add(exits.append)
        hooked = recorder.of(lambda: launcher.replay(pointers), compiled)
        triton.knobs.runtime.launch_exit_hook.remove(exits.append)
        launcher.steps, Scratch.most = [step, step], 0
        recorder.of(lambda: launcher.replay(pointers), compiled)
        yield dict(
            held=Scratch.most,
            kernel=compiled.name,
            scratch=compiled.metadata.global_scratch_size,
            ours=ours,
            hooked=hooked,
            exits=len(exits),
            theirs=recorder.of(theirs, compiled),
        )


def main(config, calls):
    import torch
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from kernfit.config.reader import load_config

    torch.cuda.device = mock.MagicMock()
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda _: STREAM
    triton.runtime.driver.set_active(CudaDriver())
    recorder, loaded = Recorder(), load_config(Path(config))
    found = [
        it for call in json.loads(calls) for it in compare(recorder, loaded, *call)
    ]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
