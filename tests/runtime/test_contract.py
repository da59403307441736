"""What holds for every call: isolation, bounds, repeatability, dispatch and streams."""

import pytest
import torch
from conftest import GPU, ROOT
from operation_calls import (
    BF16,
    CHUNKED,
    FAMILIES,
    NAN,
    PACKED,
    assert_right,
    assert_same,
    call,
    evaluate,
    packed_call,
    randn,
    run,
    tensor_names,
    token_names,
)

from kernfit import ops
from kernfit.harness.loading import load_package
from kernfit.harness.running import Runner
from kernfit.kernels._shared.dispatch import dispatcher
from kernfit.kernels.mul_sum.op import OPERATION

MALFORMED = [
    (0, 60, 48),
    (-5, 10, 48),
    (40, 20, 0),
    (0, 2**31 - 1, -(2**31)),
    (0, 20, 4800),
]


@pytest.mark.parametrize(
    "family, edges",
    [
        (family, edges)
        for index, family in enumerate(PACKED)
        for edges in (MALFORMED[index % 2 :: 2] if family in CHUNKED else MALFORMED)
    ],
    ids=str,
)
def test_malformed_offsets_stay_inside_the_tensors(family, edges, monkeypatch):
    """Under the interpreter each access is watched; a GPU would report a wild one."""
    package, accesses = load_package(ROOT / "generated"), []
    if not GPU:
        from kernfit.harness.memory import Watch

        def inside(watch, pointers, *rest):
            accesses.append(list(watch._locate(pointers, rest[0], "access")))

        monkeypatch.setattr(Watch, "_load", inside)
        monkeypatch.setattr(Watch, "_store", inside)
        monkeypatch.setattr(Runner, "_check_written", lambda *_: None)
    steering = package.runtime("steering")
    arguments = packed_call(family, *edges)
    with steering.steered(steering.Steering(backend=Runner(package, family))):
        evaluate(package.function(family), arguments, gradients=True)
    assert GPU or accesses
    untouched = packed_call(family, *edges)
    assert_same(
        {it: arguments[it] for it in tensor_names(arguments)},
        {it: untouched[it] for it in tensor_names(untouched)},
    )


@pytest.mark.parametrize("family", PACKED)
def test_malformed_offsets_raise_when_checked(family, monkeypatch):
    monkeypatch.setenv("KERNFIT_CHECK", "1")
    assert_right(family, packed_call(family, 3, 3, 40))
    for edges in MALFORMED:
        with pytest.raises(ValueError, match=r"cu_seqlens\[\d\] is -?\d+; expected"):
            getattr(ops, family)(**packed_call(family, *edges))


def assert_isolated(family, arguments, spoiled, dims):
    """NaN at index 0 of a dimension of some tensors leaves index 1 as it was."""
    clean = run(family, arguments, gradients=True)
    for name, dim in spoiled.items():
        arguments[name].select(dim, 0).fill_(NAN)
    found = run(family, arguments, gradients=True)
    assert next(iter(found.values())).isnan().any()
    for name, dim in dims.items():
        assert torch.equal(found[name].select(dim, 1), clean[name].select(dim, 1)), name


@pytest.mark.parametrize(
    "family, inputs, results",
    [
        ("mul_sum", "x0 x1", "out"),
        ("diag_ssm", "u initial_state", "out[0] out[1]"),
        ("linear_attention", "q k v initial_state", "out[0] out[1]"),
        ("solve_tril", "A", "out"),
        ("sketched_linear", "x", "out"),
    ],
)
def test_a_nan_stays_in_its_batch_entry(family, inputs, results):
    names = [*results.split(), *(f"d_{it}" for it in inputs.split())]
    spoiled = dict.fromkeys(inputs.split(), 0)
    assert_isolated(family, call(family), spoiled, dict.fromkeys(names, 0))


@pytest.mark.parametrize(
    "family, inputs, results",
    [
        ("diag_ssm", dict(u=1, A=0, B=0, C=0, D=0), {"out[0]": 1, "out[1]": 1}),
        ("linear_attention", dict(q=2, k=2, v=2), {"out[0]": 2, "out[1]": 1}),
        ("solve_tril", dict(A=2), {"out": 2}),
    ],
)
def test_a_nan_stays_in_its_head(family, inputs, results):
    gradients = {f"d_{name}": dim for name, dim in inputs.items()}
    assert_isolated(family, call(family), inputs, results | gradients)


@pytest.mark.parametrize("family", PACKED)
def test_a_nan_stays_in_its_sequence(family):
    arguments = packed_call(family, 0, 5, 27, 48)
    clean = run(family, arguments, gradients=True)
    tokens = token_names(arguments)
    for name in tokens:
        arguments[name][:, :5] = arguments[name][:, 27:] = NAN
    found = run(family, arguments, gradients=True)
    for name in (next(iter(found)), *(f"d_{it}" for it in tokens)):
        assert torch.equal(found[name][:, 5:27], clean[name][:, 5:27]), name
    if "out[1]" in found:
        assert torch.equal(found["out[1]"][1], clean["out[1]"][1])


SPLIT_SUMS = {
    "mul_sum": dict(terms=3003, rows=1, cols=3),
    "diag_ssm": dict(B=18, H=2, L=37),
    "linear_attention": dict(B=1, H=1, T=533),
    "solve_tril": {},
    "sketched_linear": dict(inputs=1100),
    "gated_delta_rule": dict(B=1, T=70),
    "gated_delta_mixer": dict(B=1, T=70),
    "gated_attention": dict(B=1, T=40),
    "ssd": dict(B=1, T=40),
    "ssd_mixer": dict(B=1, T=40),
    "selective_scan": dict(B=1, T=70, D=40),
    "causal_conv1d": dict(T=300),
    "gated_rms_norm": dict(T=300),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_on_every_run(family):
    first = assert_right(family, call(family, **SPLIT_SUMS[family]), gradients=True)
    for _ in range(5 if GPU else 1):
        assert_same(run(family, call(family, **SPLIT_SUMS[family]), True), first)


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_are_left_alone(family):
    arguments, fresh = call(family), call(family)
    run(family, arguments, gradients=True)
    assert all(torch.equal(arguments[it], fresh[it]) for it in tensor_names(fresh))


def experts(terms=2, cols=4096):
    return dict(x0=randn(1, terms, cols, dtype=BF16), x1=randn(1, terms, 1, dtype=BF16))


def test_explain_names_the_variant_with_the_most_assumptions():
    exact = ops.explain("mul_sum", **experts(8, 4096))
    assert exact.variant == "bf16_terms8_rows1_cols4096_x1_per_term"
    assert exact.specialized and exact.variant in str(exact)
    looser = ops.explain("mul_sum", **experts(8, 2048))
    assert looser.variant == "bf16_terms8_rows1_cols_x1024_x1_per_term"


def test_explain_says_which_guard_a_near_miss_failed():
    arguments = experts()
    why = ops.explain("mul_sum", arguments["x0"], arguments["x1"].half())
    assert (why.variant, why.specialized) == ("generic", False)
    assert (
        "not bf16_terms2_rows1_cols4096_x1_per_term:\n"
        "    x1_dtype is float16, not bfloat16"
    ) in str(why)


def test_strict_mode_refuses_the_generic_variant_even_when_cached(monkeypatch):
    assert_right("mul_sum", call("mul_sum"))
    monkeypatch.setenv("KERNFIT_STRICT", "1")
    assert_right("mul_sum", experts())
    for family in FAMILIES:
        with pytest.raises(RuntimeError, match="KERNFIT_STRICT") as raised:
            getattr(ops, family)(**call(family))
        assert str(ops.explain(family, **call(family))) in str(raised.value)
    monkeypatch.setenv("KERNFIT_STRICT", "0")
    assert_right("mul_sum", call("mul_sum"))


def test_a_variant_cannot_be_forced_on_a_call_that_breaks_its_guards():
    with ops.force("mul_sum", "bf16_terms2_rows1_cols4096_x1_per_term"):
        with pytest.raises(ValueError, match="terms is 8, not 2"):
            ops.mul_sum(**experts(8))
    with ops.force("mul_sum", "fastest"), pytest.raises(ValueError, match="generic"):
        ops.mul_sum(**experts())


def test_the_cache_of_decisions_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatcher, "CACHE_SIZE", 3)
    OPERATION.forward.cache.clear()
    for batch in (2, 3, 4, 5, 6, 7, 2):
        assert_right("mul_sum", call("mul_sum", B=batch))
    assert len(OPERATION.forward.cache) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_run_on_the_current_stream(family):
    arguments, function = call(family), getattr(ops, family)
    expected = evaluate(function, arguments)
    first = arguments[tensor_names(arguments)[0]]
    values, stream = first.clone(), torch.cuda.Stream()
    first.fill_(NAN)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would see the NaN
        first.copy_(values)
        found = evaluate(function, arguments)
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cuda_graph_replays_on_new_values(family):
    arguments, function = call(family, **SPLIT_SUMS[family]), getattr(ops, family)
    evaluate(function, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = evaluate(function, arguments)
    arguments[tensor_names(arguments)[0]].mul_(-0.5)
    graph.replay()
    assert_same(captured, evaluate(function, arguments))
