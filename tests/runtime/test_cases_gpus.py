"""Faults that show only on another GPU, or as time spent compiling."""

import json
import os
import subprocess
import sys

import pytest
import torch
import triton
from conftest import DEVICE, GPU, ROOT
from fitting import kernfit, python
from operation_calls import BF16, FAMILIES, GATED, LENGTH, assert_right, call

from kernfit import ops
from kernfit.harness.cases import Case, typical_case
from kernfit.harness.jobs import find_jobs
from kernfit.harness.sampling import mapped
from kernfit.harness.trial import Trial
from kernfit.spec import Size
from kernfit.verify.subject import Subject

HANDFUL = 6
LENGTHS = [64, *(it for it in range(20, 2821, 14) if it != 64)][:201]
LARGEST = {
    "mul_sum": dict(batch=2),
    "diag_ssm": dict(batch=1, H=2, N=2048, L=512),
    "linear_attention": dict(B=1, T=64, H=2, K=512, V=512),
    "solve_tril": dict(B=1, T=64, H=2, BT=64),
    "sketched_linear": dict(rows=256, inputs=512, outputs=512, terms=4, rank=128),
    "gated_delta_rule": dict(B=1, T=1024, H=1, HV=1, K=256, V=512),
    "gated_delta_mixer": dict(B=1, T=64, H=1, HV=1, K=256, V=512),
    "gated_attention": dict(B=1, T=64, H=1, HV=1, K=256, V=512, per_channel=True),
    "ssd": dict(B=1, T=64, H=1, HV=1, K=256, V=512),
    "ssd_mixer": dict(B=1, T=64, H=1, HV=1, K=256, V=512),
    "selective_scan": dict(B=1, T=64, channels=64, N=256, projects=True),
    "causal_conv1d": dict(B=1, T=64, D=512, W=8),
    "gated_rms_norm": dict(outer=2, width=10000),
}


def on_absent_gpus(config, calls):
    script = [sys.executable, ROOT / "tests/support/absent_gpu.py"]
    done = subprocess.run(
        [*script, config, json.dumps(calls)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def on_a_small_second_gpu():
    calls = [[it, LARGEST[it] | {"dtype": "float32"}, 1] for it in FAMILIES]
    seen = on_absent_gpus(ROOT / "kernels.toml", calls)
    return dict(zip(FAMILIES, seen, strict=True))


@pytest.mark.host
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.compiles
def test_the_largest_tiles_fit_in_99_kb(family, on_a_small_second_gpu):
    launches = on_a_small_second_gpu[family]["launches"]
    assert {it["architecture"] for it in launches} == {89}
    assert max(it["shared"] for it in launches) <= 99 * 1024


@pytest.mark.host
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.compiles
def test_kernels_load_and_launch_under_their_tensors_device(
    family, on_a_small_second_gpu
):
    seen = on_a_small_second_gpu[family]
    assert {tuple(it) for it in seen["loads"]} == {(1, 1)}
    assert {(it["device"], it["stream"]) for it in seen["launches"]} == {(1, 101)}
    assert set(seen["allocations"]) == {1} and seen["current"] == 0


@pytest.mark.host
@pytest.mark.compiles
def test_the_kernels_of_one_call_load_once_each_in_threads(on_a_small_second_gpu):
    seen = on_a_small_second_gpu["sketched_linear"]
    assert len(seen["loaders"]) == len(seen["launches"]) > 1
    assert "MainThread" not in seen["loaders"]


@pytest.mark.gpu
@pytest.mark.skipif(GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_on_the_second_gpu(family):
    assert_right(family, call(family))
    found = assert_right(family, mapped(lambda it: it.to("cuda:1"), call(family)), True)
    assert {it.device.index for it in found.values()} == {1}
    assert torch.cuda.current_device() == 0


@pytest.mark.host
def test_a_variant_is_not_chosen_on_a_gpu_that_it_does_not_fit(tmp_path):
    path = tmp_path / "kernels.toml"
    path.write_text("""
        families = ["sketched_linear"]
        [[sketched_linear]]
        dtype = "bf16"
        inputs = 512
        outputs = 64
        terms = 1
        rank = 16
        knobs = { fused = false, block_m = 256, block_i = 256, stages = 2 }
    """)
    assert kernfit("gen", "--config", path) == 0
    sizes = dict(rows=256, inputs=512, outputs=64, terms=1, rank=16)
    large, small = on_absent_gpus(path, [["sketched_linear", sizes, i] for i in (0, 1)])
    assert large["variant"] != "generic"
    assert max(it["shared"] for it in large["launches"]) > 99 * 1024
    assert small["variant"] == "generic"
    assert "does not fit this GPU" in small["explained"]


@pytest.mark.host
def test_a_variant_with_too_many_threads_is_passed_over_each_time(
    tmp_path, monkeypatch
):
    path = tmp_path / "kernels.toml"
    path.write_text("""
        families = ["sketched_linear"]
        [[sketched_linear]]
        dtype = "bf16"
        rank = 16
        knobs = { fused = false, warps = 8 }
    """)
    assert kernfit("gen", "--config", path) == 0
    monkeypatch.setenv("MOST_THREADS", "128")
    sizes = dict(rows=16, inputs=64, outputs=64, terms=1, rank=16)
    seen = on_absent_gpus(path, [["sketched_linear", sizes, 0]] * 2)
    assert [it["variant"] for it in seen] == ["generic", "generic"]


@pytest.mark.host
@pytest.mark.compiles
def test_a_kernel_that_would_race_is_compiled_without_a_pipeline(tmp_path):
    path = tmp_path / "kernels.toml"
    path.write_text('families = ["linear_attention"]')
    assert kernfit("gen", "--config", path) == 0
    sizes = dict(B=1, T=150, H=1, K=64, V=64, normalize=True)

    def stages():
        (seen,) = on_absent_gpus(path, [["linear_attention", sizes, 0]])
        return [it["stages"] for it in seen["launches"]]

    assert stages() == [3]
    module = tmp_path / "generated" / "linear_attention" / "generic.py"
    module.write_text(module.read_text().replace("= settled(state)", "= state"))
    assert stages() == [1]


SERVING = """
import dataclasses, json, pathlib, sys
from kernfit.harness.cases import typical_case
from kernfit.harness.jobs import find_jobs
from kernfit.verify.compiling import serving
from kernfit.verify.subject import Subject

target, name, given = json.loads(sys.argv[1])
jobs = [it for it in find_jobs(pathlib.Path("kernels.toml"), families=[name]) if it.family == name]
sample = given.pop("sample", None)
job = next(it for it in jobs if (sample in it.row().variant.samples if sample else it.shard == 0))
subject = Subject(dataclasses.replace(job, target=target))
case = typical_case(subject.source.spec, subject.assumptions, sample or given)
print(job.variant, serving(subject, case))
"""
FOUR_BY_4096 = dict(sample=dict(B=4, T=4096))  # in bf16, with heads of 128
FP16_CHANNELS = dict(dtype="float16", per_channel=True, beta_activation="sigmoid")
S4D = dict(dtype="float32", coefficients="complex64", batch=1)


@pytest.mark.host
@pytest.mark.compiles
@pytest.mark.parametrize(
    "target, family, given",
    [
        ("sm_100", "gated_delta_rule", FOUR_BY_4096),
        ("sm_100", "gated_delta_rule_backward", FOUR_BY_4096),
        ("sm_100", "gated_delta_mixer", FOUR_BY_4096),
        ("sm_100", "gated_delta_mixer_backward", FOUR_BY_4096),
        ("sm_100", "gated_delta_rule", FP16_CHANNELS),
        ("sm_100", "diag_ssm", S4D),
        ("sm_100", "linear_attention", dict(dtype="float32")),
        ("sm_120", "gated_delta_mixer", dict(H=30, HV=30, K=96, V=192)),  # OLMo Hybrid
        ("gfx942", "ssd_backward", dict(H=1, HV=24, K=256, V=128)),  # Falcon-H1
    ],
)
def test_a_call_fits_another_gpu(target, family, given):
    """On the variant whose sample it is, or else on the generic one."""
    call = json.dumps([target, family, given])
    wanted, ran = python("-c", SERVING, call, cwd=ROOT, TRITON_INTERPRET="0").split()
    assert ran == wanted


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("direction", ["", "_backward"])
@pytest.mark.parametrize("family", ["gated_delta_rule", "gated_attention"])
def test_the_short_chunks_of_a_gpu_with_tensor_memory_are_right(
    family, direction, dtype, monkeypatch
):
    jobs = find_jobs(ROOT / "kernels.toml", families=[family])
    subject = Subject(
        next(it for it in jobs if it.family == family + direction and it.shard == 0)
    )
    given = dict(B=1, T=40, H=1, HV=1, K=40, V=20, per_channel=True, dtype=dtype)
    given |= dict(l2norm=True, beta_activation="sigmoid")
    case = typical_case(subject.source.spec, {}, given)
    module = subject.package.module(f"{family}{direction}.generic")
    monkeypatch.setattr(module, "chunk", lambda *_: 32)
    trial = Trial(subject.package, subject.source, {}, case, DEVICE)
    outcome = trial.run("generic")
    first = outcome.runner.plan.launches[0]
    assert first.args[first.kernel.arg_names.index("CHUNK")] == 32
    assert all(error <= limit for error, limit in trial.errors(outcome).values())


def specialization(launch):
    """What Triton would compile a launch anew for."""
    kernel, key = launch.kernel, []
    if not isinstance(kernel, triton.JITFunction):
        kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
    for parameter, arg in zip(kernel.params, launch.args, strict=True):
        if parameter.is_constexpr:
            key.append(str(arg))
        elif type(arg) is int and not parameter.do_not_specialize:
            key.append((arg == 1, arg % 16 == 0, arg < 2**31))
        else:
            key.append(arg is None)
    return *key, *sorted(launch.options.items())


@pytest.mark.host
@pytest.mark.parametrize("family", FAMILIES)
def test_many_lengths_need_a_handful_of_versions_of_each_kernel(family):
    jobs = find_jobs(ROOT / "kernels.toml", families=[family])
    subject = Subject(next(it for it in jobs if it.family == family and it.shard == 0))
    spec, gpu = subject.source.spec, subject.gpu("sm_90", 132, 227 * 1024)
    sizes = [it.name for it in spec.all(Size) if it.varies]
    sizes = [
        it for it in sizes if it not in ("edges", "pool_size", "inner", "prefills")
    ]
    usual, versions = typical_case(spec, {}, {}).values, {}
    for length in LENGTHS[:: 5 if family in GATED else 1]:
        plan = subject.planner(Case({**usual, sizes[-1]: length}))(gpu)
        for launch in plan.launches:
            versions.setdefault(launch.kernel.fn, set()).add(specialization(launch))
    assert 0 < sum(map(len, versions.values())) <= max(HANDFUL, len(versions) + 1)


@pytest.mark.gpu
def test_200_lengths_compile_a_handful_of_kernels(monkeypatch):
    def attend(length):
        sizes = {LENGTH["linear_attention"]: length, "K": 64, "V": 64}
        arguments = call("linear_attention", BF16, **sizes)
        ops.linear_attention(arguments["q"], arguments["k"], arguments["v"])

    attend(LENGTHS[0])
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it["key"])
    )
    for length in LENGTHS[1:]:
        attend(length)
    assert len(compiled) <= HANDFUL
