"""Our launches are Triton's own, byte for byte, and so are the kernels that they load."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import stub_driver
import torch
import triton
import triton.language as tl
from conftest import ROOT
from generating import python
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from kernfit import ops
from kernfit.kernels._shared import private_triton
from kernfit.kernels._shared.dispatch.explain import call_of
from kernfit.kernels._shared.launch.compiler import identity
from kernfit.kernels._shared.launch.gpu import Gpu
from kernfit.kernels._shared.launch.plan import Buffer, Launch

pytestmark = pytest.mark.host

NORM = dict(dtype="bfloat16", width=128)
STEP = dict(dtype="bfloat16", B=1, T=1, H=16, HV=32, in_place=True, remembers=True)
# Floats, absent tensors, a workspace, tensor descriptors, an overlapping launch and a cluster.
# No size is a multiple of just 4 or 8, for which we compile another kernel than Triton would.
CALLS = [
    # The first two share a kernel, on grids of their own.
    ["gated_rms_norm", NORM | dict(outer=16, inner=32)],
    ["gated_rms_norm", NORM | dict(outer=4097, inner=48)],
    ["gated_rms_norm", NORM | dict(outer=16, inner=1)],
    ["causal_conv1d", dict(dtype="float32", B=1, T=70, D=32, W=3, history=3)],
    [
        "gated_attention",
        dict(dtype="bfloat16", B=16, T=1024, K=64, V=64, per_channel=False),
    ],
    ["gated_delta_mixer", STEP | dict(W=4, history=4)],
]


def test_the_driver_is_given_what_triton_would_give_it(tmp_path):
    stub_driver.build(tmp_path)
    libraries = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(tmp_path),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }
    script = [stub_driver.__file__, ROOT / "kernels.toml", json.dumps(CALLS)]
    launches = json.loads(python(*script, env=environment))
    assert len(launches) >= len(CALLS)
    for it in launches:
        assert it["ours"] == it["hooked"] == it["theirs"], it["kernel"]
        assert it["ours"][1] == stub_driver.STREAM and it["ours"][-1]
        assert it["exits"] == 1
        # A kernel that starts beside the last must not get its descriptors' memory.
        assert it["held"] == (2 if it["scratch"] else 0)
    assert any(it["scratch"] for it in launches)
    (grid, *_, kernel, _), second, third = (it["ours"] for it in launches[:3])
    assert grid != second[0] and kernel == second[3] != third[3]
    assert [stub_driver.Recorder.CLUSTER, 8, 1, 1] in launches[-1]["ours"][2]


class Count(int):
    pass


def some(plain, constant: tl.constexpr, opaque, unaligned):
    pass


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("fine_grain", [False, True])
def test_launches_share_a_kernel_only_where_triton_would(place, fine_grain):
    kernel = triton.JITFunction(
        some, do_not_specialize=["opaque"], do_not_specialize_on_alignment=["unaligned"]
    )
    backend = make_backend(GPUTarget("cuda", 90, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    integers = [0, 1, 2, 4, 8, 16, 17, 48, 2**31 - 16, 2**31, 2**31 + 1, 2**63, -1, -16]
    integers += [-(2**31), -(2**31) - 16]
    others = [None, True, False, 0.5, 16.0, (3, 5), (3, 16)]
    buffers = [
        Buffer(operand, dtype, aligned)
        for operand in range(2)
        for dtype in (torch.float16, torch.float32)
        for aligned in (True, False)
    ]
    theirs, values = {}, [*integers, Count(3), Count(16), *others, *buffers]
    for value in values:
        args = tuple(value if it == place else 3 for it in range(4))
        ours = identity(Launch(kernel, 1, args, {}, fine_grain))
        assert theirs.setdefault(ours, bind(*args)[1]) == bind(*args)[1], value
    assert place == 1 or len(theirs) < len(values) - 5  # and many do share one


@pytest.mark.parametrize(
    "architecture, step, narrow",
    [("gfx942", 2**20, True), ("gfx942", 2**29, False), ("sm_90", 2**20, False)],
)
def test_on_amd_triton_learns_which_tensors_span_less_than_2_gb(
    architecture, step, narrow
):
    x = torch.empty_strided([2, 3, 8], [step, 8, 1], device="meta")
    dispatcher, call = call_of(ops.mul_sum, x, torch.empty(2, 3, 8, device="meta"))
    gpu = Gpu(architecture, 304, 64 * 1024)
    plan = dispatcher.choose(call, None, lambda plan, _: plan, gpu).run
    buffers = {it.operand: it for it in plan.launches[0].args if isinstance(it, Buffer)}
    assert [buffers[it].narrow for it in range(3)] == [narrow, *[gpu.is_amd] * 2]


AMD = """
import torch, triton, triton.language as tl
from kernfit.kernels._shared.launch import compiler, plan
from kernfit.kernels._shared.private_triton import GPUTarget

@triton.jit
def copy(x, y):
    tl.store(y + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)))

@triton.jit
def choose(x, y):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(tl.where(i < 9, x + i, y + i)))

compiler.current_target = lambda: GPUTarget("hip", "gfx942", 64)
buffers = [plan.Buffer(it, torch.float32, narrow=True) for it in range(2)]
for kernel in (copy, choose):
    compiled = compiler.compile_here(plan.Launch(kernel, 1, buffers, {}, False), 0)
    print("buffer_load" in compiled.asm["amdgcn"])
"""


def test_such_tensors_get_buffer_loads_where_triton_can_compile_them(tmp_path):
    (tmp_path / "amd.py").write_text(AMD)
    found = python(tmp_path / "amd.py", env=os.environ | {"TRITON_INTERPRET": "0"})
    assert found.split()[0] == "True" and len(found.split()) == 2


def test_no_launcher_is_imported_while_the_one_that_is_kept_is(monkeypatch):
    """Or else a kernel can get the C function of another's arguments."""
    inside, others = [], []

    def importing(*_):
        inside.append(None)
        time.sleep(0.002)
        count = len(inside) - 1
        inside.pop()
        return count

    driver = MagicMock(**{"active.launcher_cls": importing})
    monkeypatch.setattr(triton.runtime, "driver", driver)
    kernels = [MagicMock() for _ in range(40)]
    for it in kernels:
        it.__getitem__.side_effect = lambda _: others.append(importing())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(private_triton.load, kernels, [1] * 40))
    assert others == [0] * 40
