"""After `ops.warmup()`, calls compile nothing."""

import json
from pathlib import Path

import pytest
from conftest import GPU, ROOT
from fitting import examples, kernfit, python

from kernfit import ops

# Real compilation for an H100 that is not there: only loading and launching are faked.
FAKE_CARD = f"""
import sys
sys.path.append({str(ROOT / "tests/support")!r})
import absent_card
absent_card.install()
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
    Path("serve.py").write_text(FAKE_CARD + COUNTING + """
from generated._shared.dispatch import steering
from generated._shared.launch import card, launcher

gpu = torch.device("cuda", 0)

def compile_only(plan, device):
    launcher.Launcher(plan, gpu)
    return lambda *_: launcher.allocate(plan, device)

forward = ops.warmup(backward=False, device=gpu)
assert len(compiled) == forward > 0, compiled
assert all(it["num_warps"] == 2 for it in compiled), compiled
both = ops.warmup(device=gpu)
assert len(compiled) == both > forward, compiled

with steering.steered(steering.Steering(backend=compile_only, card=card.card_of(gpu))):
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
