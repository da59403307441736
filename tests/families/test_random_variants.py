"""Random entries are generated, and run on random calls that they accept."""

import pytest
import tomlkit
import torch
from conftest import DEVICE, GPU
from generating import committed_generics
from hypothesis import HealthCheck, Phase, assume, given, note, reject, settings
from hypothesis import strategies as st
from operation_calls import FAMILIES

from kernfit.config.layouts import layout_names
from kernfit.config.reader import parse_config
from kernfit.emit import package, writer
from kernfit.family.loading import BUILT_IN, load_families
from kernfit.harness.cases import Case, completed, is_valid, plain_cases, typical_case
from kernfit.harness.loading import load_package
from kernfit.harness.trial import Trial
from kernfit.spec import Input, Knob, Size
from kernfit.templates._shared.assumptions import MultipleOf, Product
from kernfit.templates._shared.journal import MANY
from kernfit.verify.values import resampled_errors

SOURCES = load_families(BUILT_IN)
LONG = dict(cols=200, L=200, T=200, N=70, K=70, V=70, inputs=200, outputs=200, rank=40)
MOST = {it: LONG | dict(edges=6) for it in FAMILIES}
MOST["causal_conv1d"] |= dict(D=200, history=9)
MOST["gated_delta_mixer"] |= dict(history=9, T=70)
MOST["ssd_mixer"] |= dict(history=9, T=70)
MOST["selective_scan"] |= dict(channels=40, N=40, T=140)
MOST["gated_rms_norm"] |= dict(width=200, outer=40)
MOST["mul_sum"] |= dict(terms=40, rows=6)
MOST["sketched_linear"] |= dict(rows=150)


@st.composite
def calls(draw, family):
    """A value for each axis. Sizes on the edge of a tile are the likeliest to go wrong."""
    spec, values = SOURCES[family].spec, {}
    for name, axis in spec.axes.items():
        most = MOST[family].get(name, 3)
        edges = [it for it in (17, 16, 15, 33, 32, 65, 64, 128, 2) if it <= most]
        sizes = st.sampled_from(edges) | st.integers(1, most)
        values[name] = draw(st.sampled_from(axis.choices) if axis.choices else sizes)
    if values.get("packed"):
        values["B"] = 1
    if "chunk_size" in values and (values["packed"] or not values["chunk_size"]):
        values["chunk_states"] = False
    if "HV" in values:
        values["HV"] *= values["H"]
    if "groups" in values:  # a view of the channels, with no stride of its own to draw
        values["groups"] = 1
    if "history" in values:
        values["history"] = max(values["history"], values["W"] - 1)
    if "has_g" in values:
        values["has_A_log"] &= values["has_g"]
        values["per_channel"] &= values["has_g"]
        values["has_dt_bias"] &= values["has_A_log"]
        values["bounded"] &= values["has_A_log"]
    if values.get("prefills"):  # the counts between follow from the other sizes
        values["prefills"] = MANY
    if "norm_groups" in values:
        values["norm_groups"] = 1
    if values.get("labelled"):
        stateful = {"packed", "in_place", "initial_state", "final_state", "remembers"}
        values |= dict.fromkeys(stateful & values.keys(), False)
    if values.get("in_place"):
        values |= {"initial_state": False} if "initial_state" in values else {}
        if "complex64" in (values.get("coefficients"), values.get("pool_dtype")):
            values["pool_dtype"] = values["coefficients"]
    elif "pooled" in values:
        values["pooled"] = False
    assume(is_valid(spec, values))
    return values


@st.composite
def entries(draw, family, values):
    """A table of the config that accepts a call with these values."""
    source, entry = SOURCES[family], {}
    for name, axis in source.spec.axes.items():
        value = values[name]
        forms = ["none" if value is None else value, "dynamic"]
        if isinstance(axis, Size) and not axis.choices:
            forms += [f"multiple of {value & -value}"] * (value % 2 == 0)
            forms += [f"at most {value}", f"at most {value + 9}"]
        entry[name] = draw(st.sampled_from(forms))
    for tensor in source.spec.all(Input):
        if tensor.name == "out":  # kernels get only a contiguous one
            continue
        layouts = layout_names(tensor)
        if tensor.name == "x0":  # both operands broadcast would be a smaller call
            layouts = [it for it in layouts if it not in tensor.layouts]
        entry.setdefault("layout", {})[tensor.name] = draw(st.sampled_from(layouts))
        entry.setdefault("align", {})[tensor.name] = draw(st.sampled_from([16, "any"]))
        if entry["layout"][tensor.name] == "contiguous" and draw(st.booleans()):
            stride = draw(st.sampled_from([2, "multiple of 3", "dynamic"]))
            entry.setdefault("strides", {})[tensor.name] = {tensor.dims[-1]: stride}
    entry["index_bits"] = draw(st.sampled_from([32, 64]))
    entry["backward"] = not (
        values.get("in_place") or values.get("remembers")
    ) and draw(st.booleans())
    passes = {"knobs": source, "backward_knobs": entry["backward"] and source.backward}
    for key, each in passes.items():
        for knob in each.spec.all(Knob) if each else ():
            small = [
                it for it in knob.choices if it is not None and _is_small(knob, it)
            ]
            if small and draw(st.booleans()):
                entry.setdefault(key, {})[knob.name] = draw(st.sampled_from(small))
    return entry


def _is_small(knob, value):
    """The largest tiles take long to compile, and fit no GPU."""
    return not isinstance(value, int) or value <= 64 or knob.name == "BLOCK"


@st.composite
def memory(draw, variant, values):
    """The variant's assumptions, with all that they leave open about memory drawn."""
    chosen = dict(variant.assumptions)
    for tensor in variant.source.spec.all(Input):
        extent, free = 1, {}
        for dim in tensor.dims:
            stride = chosen.get(f"{tensor.name}_stride_{dim}")
            stride = stride.value(values) if isinstance(stride, Product) else stride
            if isinstance(stride, int):
                extent += max(values[dim] - 1, 0) * stride
            else:
                free[dim] = stride.n if isinstance(stride, MultipleOf) else 1
        for dim in draw(st.permutations(list(free))):
            stride = extent + draw(st.integers(0, 2))
            stride += -stride % free[dim]
            chosen[f"{tensor.name}_stride_{dim}"] = stride
            extent += max(values[dim] - 1, 0) * stride
        chosen.setdefault(f"{tensor.name}_aligned", draw(st.booleans()))
    return chosen


def written(family, entry, folder):
    text = tomlkit.dumps({"families": [family], family: [entry]})
    config = parse_config(text, folder / "kernels.toml")
    with committed_generics():
        files = package.build_package(config, [])
    writer.apply(writer.compare(files, config.out), config.out)
    return config


@pytest.mark.parametrize("family", FAMILIES)
@settings(
    max_examples=2 if GPU else 3,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_a_random_variant_matches_the_reference(family, tmp_path_factory, data):
    values = data.draw(calls(family))
    entry = data.draw(entries(family, values))
    note(tomlkit.dumps(entry))
    config = written(family, entry, tmp_path_factory.mktemp(family))
    loaded = load_package(config.out)

    variants = [it for it in config.select() if not it.generic]
    assert len(variants) == 1 + entry["backward"]
    known = completed(variants[0].source.spec, values)
    assumptions = data.draw(memory(variants[0], known))
    edges = st.integers(0, values.get("T", 0))
    count = values.get("edges", 0) * values.get("packed", 0)
    offsets = sorted(data.draw(st.lists(edges, min_size=count, max_size=count)))
    for variant in variants:
        case = Case(values, subset=data.draw(st.integers(0, 3)))
        trial = Trial(loaded, variant.source, assumptions, case, DEVICE)
        if offsets:
            trial.arguments["cu_seqlens"].copy_(torch.tensor(offsets))
        try:
            outcome = trial.run(variant.name)
        except loaded.runtime("plan").DoesNotFit:
            reject()
        assert outcome.runner.ran == variant.name
        assert not trial.wrong_dtypes(outcome) and not trial.strays(outcome)
        for name, (error, allowed) in resampled_errors(trial, outcome).items():
            assert error <= allowed, name


@pytest.mark.parametrize(
    "family, sizes",
    [
        ("sketched_linear", dict(inputs=40, outputs=150, terms=1, rank=16)),
        ("linear_attention", dict(K=40, V=24, H=1, B=1)),
    ],
)
def test_gradients_that_swap_two_fixed_sizes(family, sizes, tmp_path):
    config = written(family, sizes | {"dtype": "bf16", "backward": True}, tmp_path)
    (variant,) = (
        it for it in config.select() if it.source.is_backward and not it.generic
    )
    source, assumptions = variant.source, variant.assumptions
    case = plain_cases(source.spec, assumptions)[0]
    trial = Trial(load_package(config.out), source, assumptions, case, DEVICE)
    for name, (error, allowed) in trial.errors(trial.run(variant.name)).items():
        assert error <= allowed, name


@pytest.mark.parametrize(
    "flags, length",
    [
        (dict(dtype="fp16", normalize=True), 150),
        (dict(dtype="bf16", mask="block", chunk_size=64, chunk_states=True), 530),
    ],
)
def test_attention_with_a_transposed_state(flags, length, tmp_path):
    """No heuristic chooses it, so the generic variant's cases do not reach it."""
    knobs = {"transposed": True}
    entry = dict(B=1, H=1, K=70, V=24, initial_state=True, final_state=True) | flags
    entry |= dict(backward=True, knobs=knobs, backward_knobs=knobs)
    config = written("linear_attention", entry, tmp_path)
    variants = [it for it in config.select() if not it.generic]
    assert [it.knobs for it in variants] == [{"TRANSPOSED": True}] * 2
    assert_right_at(config, variants, T=length)


@pytest.mark.parametrize(
    "dtype, bias_dtype, rows", [("fp16", "fp16", 150), ("bf16", "fp32", 1100)]
)
def test_a_sketched_layer_that_streams_its_factors(dtype, bias_dtype, rows, tmp_path):
    """The heuristics choose it for more rows than the generic variant's cases have."""
    knobs = {"streamed": True, "fused": False}
    entry = dict(inputs=100, outputs=200, terms=2, rank=40, has_bias=True)
    entry |= dict(dtype=dtype, bias_dtype=bias_dtype, backward=True)
    entry |= dict(knobs=knobs, backward_knobs=knobs)
    config = written("sketched_linear", entry, tmp_path)
    variants = [it for it in config.select() if not it.generic]
    assert [it.knobs for it in variants] == [{"STREAMED": True, "FUSED": False}] * 2
    assert_right_at(config, variants, rows=rows)


@pytest.mark.parametrize("rows, outputs, rank", [(150, 200, 40), (500, 520, 128)])
def test_a_sketched_layer_as_two_plain_products(rows, outputs, rank, tmp_path):
    """The heuristics choose it only on Hopper."""
    knobs = {"tensor_maps": True}
    entry = dict(inputs=104, outputs=outputs, terms=2, rank=rank, has_bias=True)
    entry |= dict(dtype="bf16", backward=True, knobs=knobs, backward_knobs=knobs)
    config = written("sketched_linear", entry, tmp_path)
    variants = [it for it in config.select() if not it.generic]
    for it in variants:
        assert "def up_plain" in (config.out / f"{it.label}.py").read_text()
    assert_right_at(config, variants, rows=rows)


def assert_right_at(config, variants, **sizes):
    for variant in variants:
        source, assumptions = variant.source, variant.assumptions
        case = typical_case(source.spec, assumptions, sizes)
        trial = Trial(load_package(config.out), source, assumptions, case, DEVICE)
        for name, (error, allowed) in trial.errors(trial.run(variant.name)).items():
            assert error <= allowed, name
