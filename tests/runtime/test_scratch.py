"""A forward call's scratch memory is bounded, and a call cut into slabs stays right."""

import itertools
import random

import pytest
from conftest import DEVICE, ROOT
from operation_calls import (
    BF16,
    CHUNKED,
    FAMILIES,
    FP16,
    FP32,
    among_nans,
    assert_right,
    call,
    forget,
)
from torch_calls import operation

from kernfit.config.reader import load_config
from kernfit.harness.cases import Case, is_valid, typical_case
from kernfit.harness.loading import load_package
from kernfit.harness.sampling import leaves
from kernfit.harness.trial import Trial
from kernfit.kernels._shared.assumptions import MultipleOf, Product
from kernfit.kernels._shared.dispatch import slabs
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher

ALLOWANCE = 256e6
CONFIG = load_config(ROOT / "kernels.toml")
SOURCES = {it.name: it for it in CONFIG.sources}
TWO_PASSES = dict(inputs=40, outputs=24, terms=2, rank=70)


def planned(family, case):
    """The plan of a call on an H100, and the bytes of its inputs and results."""
    package = load_package(CONFIG.out)
    gpu = package.runtime("gpu").Gpu("sm_90", 132, 227 * 1024)
    trial = Trial(package, SOURCES[family], {}, case, "meta")
    outcome = trial.run(None, gpu)
    tensors = [*dict(leaves(trial.arguments)).values(), *outcome.results.values()]
    return outcome.runner.plan, sum(it.numel() * it.element_size() for it in tensors)


def random_cases(spec, count):
    """Sizes from a thirtieth of the typical ones to thirty times."""
    chance = random.Random(0)

    def draw(axis):
        if axis.choices:
            return chance.choice(axis.choices)
        size = max(1, int(axis.typical * 2 ** chance.uniform(-5, 5)))
        return min(size, axis.maximum or size)

    drawn = (
        {name: draw(it) for name, it in spec.axes.items()} for _ in itertools.count()
    )
    valid = (Case(it) for it in drawn if is_valid(spec, it))
    return list(itertools.islice(valid, count))


def halved_factors(values):
    """The bytes of `sketched_linear`'s copy of its fp32 factors."""
    if "rank" not in values or values["dtype"] != "float32":
        return 0
    return 8 * values["terms"] * values["rank"] * (values["inputs"] + values["outputs"])


@pytest.mark.host
@pytest.mark.parametrize("family", CHUNKED)
def test_the_scratch_of_a_gated_layer_is_about_the_size_of_the_call(family):
    sizes = dict(dtype="bfloat16", B=1, T=8192, H=16, HV=32, K=128, V=128)
    plan, size = planned(family, typical_case(SOURCES[family].spec, {}, sizes))
    assert 0 < plan.workspace < 1.1 * size


@pytest.mark.host
@pytest.mark.parametrize("B, T", [(4, 2048), (1, 16384)])
def test_the_scratch_of_mambas_scan_is_a_twentieth_of_the_call(B, T):
    sizes = dict(dtype="bfloat16", B=B, T=T, channels=5120, N=16, projects=True)
    case = typical_case(SOURCES["selective_scan"].spec, {}, sizes)
    plan, size = planned("selective_scan", case)
    assert 0 < plan.workspace < size / 20


@pytest.mark.host
@pytest.mark.parametrize(
    "family", [it for it in FAMILIES if it not in (*CHUNKED, "selective_scan")]
)
def test_scratch_is_a_quarter_of_the_call_or_256_mb(family):
    checked = 0
    for case in random_cases(SOURCES[family].spec, 150):
        if halved_factors(case.values) > ALLOWANCE / 2:
            continue
        try:
            plan, size = planned(family, case)
        except ValueError as refused:
            assert "a grid holds" in str(refused)
            continue
        assert plan.workspace <= max(ALLOWANCE, size / 4), case
        checked += 1
    assert checked > 100


@pytest.mark.host
@pytest.mark.parametrize(
    "family, sizes, count",
    [
        ("sketched_linear", dict(dtype="float16", rows=8192, rank=256), 1),
        ("sketched_linear", dict(dtype="float16", rows=65536, rank=256), 2),
        ("diag_ssm", dict(batch=4, N=2048, L=16384), 1),
        ("diag_ssm", dict(batch=32, N=4096, L=16384), 2),
    ],
)
def test_only_a_call_over_the_allowance_is_cut(family, sizes, count):
    plan, _ = planned(family, typical_case(SOURCES[family].spec, {}, sizes))
    assert plan.slabs == count


def allow_nothing(monkeypatch, module):
    monkeypatch.setattr(module, "ALLOWANCE", 1)
    monkeypatch.setattr(module, "_footprint", lambda *_: 0)


@pytest.fixture
def cut(monkeypatch):
    """Allows so few bytes that small calls are cut. Gives the plans that were made."""
    plans = []

    def watched(*args):
        plans.append(slabs.in_slabs(*args))
        return plans[-1]

    allow_nothing(monkeypatch, slabs)
    monkeypatch.setattr("kernfit.kernels._shared.dispatch.dispatcher.in_slabs", watched)
    for family in FAMILIES:
        forget(monkeypatch, operation(family).forward)
    return plans


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
def test_rows_in_slabs_with_their_gradients(dtype, cut):
    arguments = call("sketched_linear", dtype, B=5, **TWO_PASSES)
    assert_right("sketched_linear", arguments, gradients=dtype == FP16)
    assert cut[0].slabs > 1


def test_strided_rows_in_slabs_keep_their_alignment(cut):
    arguments = call("sketched_linear", FP16, B=19, **TWO_PASSES)
    arguments["x"] = among_nans(arguments["x"])  # rows 86 bytes apart
    assert_right("sketched_linear", arguments)
    assert cut[0].slabs == 3
    buffers = [it for launch in cut[0].launches for it in launch.args]
    assert {it.offset % 16 for it in buffers if isinstance(it, slabs.Buffer)} == {0}


@pytest.mark.parametrize("shared", [False, True])
def test_sequences_in_slabs_keep_their_own_states(shared, cut):
    arguments = call("diag_ssm", B=3, H=1, L=8196, N=32)
    if shared:
        arguments["u"] = arguments["u"][:1].expand(3, 1, -1)
    assert_right("diag_ssm", arguments)
    assert cut[0].slabs == 3


def test_verify_watches_the_slabs_of_a_tensor_as_one(monkeypatch):
    source = SOURCES["sketched_linear"]
    sizes = dict(dtype="float16", rows=19) | TWO_PASSES
    case = Case(typical_case(source.spec, {}, sizes).values, "gaps")
    package = load_package(CONFIG.out)
    allow_nothing(monkeypatch, package.runtime("slabs"))
    trial = Trial(package, source, {}, case, DEVICE)
    outcome = trial.run("generic")
    assert outcome.runner.plan.slabs > 1 and not outcome.runner.sampled
    assert all(error <= allowed for error, allowed in trial.errors(outcome).values())


@pytest.mark.parametrize(
    "assumptions, rows",
    [
        ({}, [1] * 12),
        ({"rows": MultipleOf(3)}, [3] * 4),
        ({"rows": 12}, [12]),
        ({"x_stride_inputs": Product(1, ("rows",))}, [12]),
    ],
)
def test_slabs_keep_what_a_variant_assumes(assumptions, rows, cut):
    forward = operation("sketched_linear").forward
    arguments = call("sketched_linear", BF16, B=12, **TWO_PASSES)
    seen = forward.inspect(list(arguments.values()), (("split",), False))
    gpu = load_package(CONFIG.out).runtime("gpu").INTERPRETER
    (launch,) = forward.variants[-1].launchers(forward.package, gpu.architecture)
    plan = slabs.in_slabs(
        lambda facts: slabs.Plan(launch, forward.signature, facts, seen.results, gpu),
        seen.facts,
        "rows",
        assumptions,
    )
    last = [it for it in plan.launches if it.kernel is plan.launches[-1].kernel]
    assert [it.args[it.kernel.arg_names.index("rows")] for it in last] == rows


def test_an_independent_size_leads_every_output():
    forward = operation("diag_ssm").forward
    with pytest.raises(ValueError, match="'H'; expected the first dimension"):
        Dispatcher(forward.package, forward.describe, forward.readable, "H")
