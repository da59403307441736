"""After `ops.warmup()`, calls compile nothing."""

import json
from pathlib import Path

import pytest
from conftest import GPU, ROOT
from fitting import examples, kernfit, python

from kernfit import ops
from kernfit.kernels._samples import OPERATIONS
from kernfit.kernels._shared.dispatch.warmup import Warming
from kernfit.kernels._shared.launch.gpu import Gpu
from kernfit.kernels.gated_delta_mixer import table

# Real compilation for an H100 that is not there: only loading and launching are faked.
FAKE_GPU = f"""
import sys
sys.path.append({str(ROOT / "tests/support")!r})
import absent_gpu
absent_gpu.install()
"""
COUNTING = """
import torch, triton
from generated import ops

compiled = []
triton.knobs.compilation.listener = lambda **it: compiled.append(it["metadata"])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_unknown_operation_is_named():
    with pytest.raises(ValueError, match="no operation 'mul_sun'; .* mul_sum"):
        ops.warmup("mul_sun")


def test_without_specialized_kernels_to_compile_it_returns_0(tmp_path):
    if GPU:
        Path("kernels.toml").write_text('families = ["mul_sum"]')
        assert kernfit("gen") == 0
        code = "from generated import ops; print(ops.warmup())"
        assert python("-c", code, cwd=tmp_path) == "0\n"
    else:
        assert ops.warmup() == 0


@pytest.mark.host
def test_calls_of_any_size_find_their_kernels_compiled(tmp_path):
    Path("kernels.toml").write_text(
        'families = ["mul_sum"]\n[[mul_sum]]\ndtype = "fp32"\nterms = 2\nrows = 1\n'
        "cols = 200\nbackward = true\n"
    )
    record = {"fp32_terms2_rows1_cols200": {"knobs": {"WARPS": 2}}}
    Path("tuning/sm_90").mkdir(parents=True)
    Path("tuning/sm_90/mul_sum.json").write_text(
        json.dumps({"format": 1, "variants": record})
    )
    assert kernfit("gen") == 0
    Path("serve.py").write_text(FAKE_GPU + COUNTING + """
from generated._shared.dispatch import steering
from generated._shared.launch import gpu, launcher

cuda = torch.device("cuda", 0)

def compile_only(plan, device):
    launcher.Launcher(plan, cuda)
    return lambda *_: launcher.allocate(plan, device)

forward = ops.warmup(backward=False, device=cuda)
assert len(compiled) == forward > 0, compiled
assert all(it["num_warps"] == 2 for it in compiled), compiled
both = ops.warmup(device=cuda)
assert len(compiled) == both > forward, compiled

with steering.steered(steering.Steering(backend=compile_only, gpu=gpu.gpu_of(cuda))):
    for batch in (1, 2, 7, 16, 100, 4099):
        x = torch.empty(batch, 2, 200, device="meta", requires_grad=True)
        for other in (x, x.detach()):
            ops.mul_sum(x, other).sum().backward()
    assert len(compiled) == both, compiled[both:]
    ops.mul_sum(x.half(), x)
print(len(compiled) - both)
""")
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    assert python("serve.py", cwd=tmp_path, **environment) == "1\n"  # the generic one


@pytest.mark.host
@pytest.mark.compiles
def test_a_thousand_lengths_of_a_model_need_no_kernel_that_warmup_lacks(tmp_path):
    """Planned for an H100, and not compiled."""
    config = {"model_type": "qwen3_5_text", "dtype": "bfloat16"}
    Path("config.json").write_text(json.dumps(config))
    assert kernfit("init", "--model", ".") == 0 and kernfit("gen") == 0
    Path("serve.py").write_text("""
import random, torch
from generated import ops
from generated._samples import OPERATIONS
from generated._shared.dispatch import explain, warmup
from generated._shared.launch import gpu, compiler
from generated.gated_delta_mixer import table

h100, warm, chance = gpu.Gpu("sm_90", 132, 227 * 1024), set(), random.Random(0)
for variant in table.VARIANTS:
    if variant.assumptions.get("index_bits") == 32:
        it = warmup.Warming(table, variant, OPERATIONS[table.NAME], h100)
        warm |= {compiler.identity(p.launches[0]) for p in it.plans(it.launchers[0])}

def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")

weights, needed = [empty(8192, 4), empty(32), empty(32), empty(128)], set()
for _ in range(1000):
    B, T = int(2 ** chance.uniform(0, 4)), int(2 ** chance.uniform(0, 13))
    states = dict(conv_state=empty(B, 8192, 4), state=empty(B, 32, 128, 128, dtype=torch.float32))
    tokens = [empty(B, T, *it) for it in ([8192], [32, 128], [32], [32])]
    dispatcher, call = explain.call_of(ops.gated_delta_mixer, *tokens, *weights, key_heads=16, **states)
    plan = dispatcher.choose(call, None, lambda plan, _: plan, h100).run
    needed |= set(map(compiler.identity, plan.launches))
print(len(needed) > 5, len(needed - warm))
""")
    assert python("serve.py", cwd=tmp_path, TRITON_INTERPRET="0") == "True 0\n"


@pytest.mark.host
@pytest.mark.parametrize(
    "good, bad",
    [({"saving": False}, {"saving": True}), ({"HV": 256}, {"HV": 4096})],
    ids=["gradients with a state", "too many heads to compile"],
)
def test_a_call_that_would_be_refused_is_not_planned(good, bad):
    assumed = {"in_place": True, "T": 1}
    variant = next(
        it
        for it in table.VARIANTS
        if assumed.items() <= it.assumptions.items() and "H" not in it.assumptions
    )
    warming = Warming(table, variant, OPERATIONS[table.NAME], Gpu("sm_90", 132, 2**17))
    call = warming._starts(warming._options())[0] | {"H": 1, "saving": False}
    assert list(warming._calls([call | good]))
    assert not list(warming._calls([call | bad]))


@pytest.mark.gpu
def test_attention_compiles_nothing_after_warmup(tmp_path):
    Path("kernels.toml").write_text(
        'families = ["linear_attention"]\n'
        '[[linear_attention]]\ndtype = "bf16"\nH = 2\nK = 32\nV = 32\n'
    )
    assert kernfit("gen") == 0
    Path("serve.py").write_text(COUNTING + examples("workflow.md")["serve.py"] + """
warm = len(compiled)
for B, T in [(1, 1), (2, 7), (16, 64), (3, 1000), (1, 9001), (300, 40)]:
    x = torch.ones(B, T, 2, 32, dtype=torch.bfloat16, device="cuda")
    o, _ = ops.linear_attention(x, x, x, scale=1 / 32)
    assert abs(o[-1, -1, -1, -1].item() / T - 1) < 1e-2
print(warm > 0, compiled[warm:])
""")
    assert python("serve.py", cwd=tmp_path, KERNFIT_STRICT="1") == "True []\n"
