"""Which compilation of a kernel is kept."""

import re
from types import SimpleNamespace

import pytest
from conftest import ROOT
from fitting import python

from kernfit.kernels._shared.launch.compiler import fitted
from kernfit.kernels._shared.launch.plan import DoesNotFit
from kernfit.kernels._shared.launch.races import overwrites_an_operand

LOADS = [
    "%token = ttg.async_copy_global_to_local %pointers, %slot mask %mask",
    "ttng.async_tma_copy_global_to_local %tiles[%row, %zero] %slot, %barrier, %true",
]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(
    "buffers, pendings, races", [(2, 1, True), (3, 1, False), (2, 0, False)]
)
def test_a_load_into_a_running_products_operand(load, buffers, pendings, races):
    lines = [
        f"%ring = ttg.local_alloc : () -> !ttg.memdesc<{buffers}x64x64xbf16>",
        "%slot = ttg.memdesc_index %ring[%index]",
        load,
        load,
        "%sum = ttng.warp_group_dot %left, %slot, %zeros {isAsync = true}",
        f"%done:2 = ttng.warp_group_dot_wait %sum, %slot {{pendings = {pendings} : i32}}",
        load,
    ]
    assert overwrites_an_operand("\n".join(lines)) == races


@pytest.mark.parametrize("ctas, error", [(4, DoesNotFit), (1, RuntimeError)])
def test_only_a_cluster_that_fails_to_compile_is_passed_over(ctas, error):
    def build(**_):
        raise RuntimeError("PassManager::run failed")

    with pytest.raises(Exception) as caught:
        fitted(SimpleNamespace(kernel=None, options={"num_ctas": ctas}), build, 2**16)
    assert caught.type is error


def compilation(stages, **needs):
    target = SimpleNamespace(arch=100, warp_size=32)
    metadata = SimpleNamespace(**dict(shared=0, num_warps=4, target=target) | needs)
    return SimpleNamespace(name="sweep", stages=stages, metadata=metadata, asm={})


@pytest.mark.parametrize(
    "need, most, unit",
    [
        ("shared", 2**16, "bytes of shared memory"),
        ("tmem_size", 512, "columns of tensor memory"),
        ("num_warps", 32, "threads"),
    ],
)
def test_stages_are_given_up_for_each_limit(need, most, unit):
    def fitted_with(sizes):
        def build(num_stages):
            return compilation(num_stages, **{need: sizes[num_stages]})

        return fitted(SimpleNamespace(options={}), build, 2**16)

    assert fitted_with({3: most + 1, 2: most}).stages == 2
    with pytest.raises(DoesNotFit, match=rf"sweep needs \d+ {unit}; the GPU has"):
        fitted_with(dict.fromkeys((1, 2, 3), most + 1))


REFUSED = """
import triton, triton.language as tl
from kernfit.kernels._shared.launch.limits import exceeded
from kernfit.kernels._shared.private_triton import GPUTarget, compile_for

@triton.jit
def share(x, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(x + tl.arange(0, N), values / tl.sum(values))

@triton.jit
def products(x, N: tl.constexpr):
    rows = x + tl.arange(0, 128)[:, None] * 1024
    at, inner = rows + tl.arange(0, N), tl.arange(0, 16)
    a, b, c = tl.load(at).to(tl.float32), tl.load(at + N).to(tl.float32), tl.zeros([128, N], tl.float32)
    for step in range(tl.num_programs(0)):
        left, right = tl.load(rows + step + inner), tl.load(x + inner[:, None] * N + tl.arange(0, N))
        a, b, c = tl.dot(left, right, a), tl.dot(left, right, b), tl.dot(left, right, c)
    tl.store(at, a * b * c)

for target, kernel, kind, N, options in [
    (("cuda", 80, 32), share, "*fp32", 2**16, dict(num_warps=32, maxnreg=168)),
    (("cuda", 80, 32), share, "*fp32", 2**16, dict(num_warps=32)),
    (("hip", "gfx942", 64), share, "*fp32", 2**11, dict(num_warps=32)),
    (("cuda", 100, 32), products, "*fp16", 256, dict(num_warps=8)),
    (("cuda", 100, 32), products, "*fp16", 128, dict(num_warps=8)),
]:
    arguments = [(kind, 16), ("constexpr", N)]
    print(exceeded(compile_for(GPUTarget(*target), kernel, arguments, **options), 2**20))
"""


@pytest.mark.host
@pytest.mark.compiles
def test_real_kernels_that_a_gpu_would_refuse(tmp_path):
    (tmp_path / "refused.py").write_text(REFUSED)
    lines = python("refused.py", cwd=tmp_path, TRITON_INTERPRET="0").splitlines()
    assert [re.sub(r"needs \d+", "needs", it) for it in lines] == [
        "share needs registers; the GPU has 65536",
        "None",
        "share needs threads; the GPU has 1024",
        "products needs columns of tensor memory; the GPU has 512",
        "None",
    ]


@pytest.mark.host
@pytest.mark.compiles
def test_a_cluster_step_compiles_with_only_its_first_axis_dealt_out():
    """Which axis Triton takes can turn on a weight's dtype, and a second one breaks it."""
    script = """
import itertools, re, torch
from kernfit import ops
from kernfit.kernels._shared.dispatch.explain import call_of
from kernfit.kernels._shared.launch import gpu, compiler
from kernfit.kernels._shared.private_triton import GPUTarget

def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")

h100, dtypes = gpu.Gpu("sm_90", 132, 227 * 1024), (torch.bfloat16, torch.float32)
for H, decays, pooled, dtype in itertools.product((8, 16), ((), (128,)), (0, 1), dtypes):
    D, rows = (2 * H + 16) * 128, 1 + pooled
    dispatcher, call = call_of(
        ops.gated_delta_mixer,
        *(empty(1, 1, *it) for it in ([D], [16, 128], [16, *decays], [16])),
        *(empty(D, 4), empty(16, dtype=dtype), empty(16, *decays, dtype=dtype), empty(128)),
        key_heads=H,
        activation="sigmoid" if decays else "silu",
        conv_state=empty(rows, D, 4),
        state=empty(rows, 16, 128, 128, dtype=torch.float32),
        slots=empty(1, dtype=torch.int32) if pooled else None,
    )
    (launch,) = dispatcher.choose(call, None, lambda plan, _: plan, h100).run.launches
    compiled = compiler.compile_for(
        GPUTarget("cuda", 90, 32), launch.kernel, compiler.specialization(launch), **launch.options
    )
    print(compiled.name, *set(re.findall(r"CGALayout = \\[\\[(\\d)", compiled.asm["ttgir"])))
"""
    found = python("-c", script, cwd=ROOT / "tests", TRITON_INTERPRET="0")
    assert found.splitlines() == ["cluster_step 1"] * 16
