"""A bad call raises before any launch, and names the argument, its value and the remedy."""

import os
import subprocess
import sys

import pytest
import torch
from conftest import DEVICE
from operation_calls import (
    FAMILIES,
    PACKED,
    call,
    offsets,
    packed_call,
    randn,
    tensor_names,
)

from kernfit import ops


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


HALF = torch.float16
STATE = ones(2, 2, 6, 10)
BAD = {
    "mul_sum": [
        (dict(x1=ones(2, 4, 5, 1)), ValueError, "x1", "[2, 4, 5, 1]", "[2, 3, 5, 7]"),
        (dict(x0=ones(*[1] * 7)), ValueError, "x0", "7", "6"),
        (dict(dim=4), ValueError, "dim", "4", "-4 to 3"),
        (dict(dim=None), TypeError, "dim", "None", "integer"),
        (dict(dim=[1]), TypeError, "dim", "[1]", "integer"),
        (dict(dim=1.0), TypeError, "dim", "1.0", "integer"),
        (dict(dim=True), TypeError, "dim", "True", "integer"),
    ],
    "diag_ssm": [
        (dict(u=ones(1, 2, 2, 37)), ValueError, "u", "[1, 2, 2, 37]", "[batch, H, L]"),
        (dict(u=ones(2, 3, 37), initial_state=None), ValueError, "A", "[2, 5]", "[3, 5]"),
        (dict(A=ones(5)), ValueError, "A", "[5]", "[H, N]"),
        (dict(B=ones(2, 5, 1)), ValueError, "B", "[2, 5, 1]", "[H, N]"),
        (dict(C=ones(2, 4)), ValueError, "C", "[2, 4]", "[2, 5]"),
        (dict(D=ones(3)), ValueError, "D", "[3]", "[2]"),
        (dict(initial_state=ones(2, 5)), ValueError, "initial_state", "[2, 5]", "[2, 2, 5]"),
        (dict(initial_state=ones(2, 2, 5) * 1j), TypeError, "initial_state", "complex64", "float32"),
        (dict(output_final_state="no"), TypeError, "output_final_state", "str", "True"),
        (dict(precision="high"), ValueError, "precision", "'high'", "'ieee'"),
    ],
    "linear_attention": [
        (dict(q=ones(37, 2, 6)), ValueError, "q", "[37, 2, 6]", "[B, T, H, K]"),
        (dict(k=ones(2, 37, 2, 7)), ValueError, "k", "[2, 37, 2, 7]", "[2, 37, 2, 6]"),
        (dict(v=ones(2, 37, 2, 10, dtype=HALF)), TypeError, "v", "float16", "float32"),
        (dict(v=ones(2, 37, 2, 513)), ValueError, "v", "513", "512"),
        (dict(scale="1"), TypeError, "scale", "str", "number"),
        (dict(scale=ones()), TypeError, "scale", "Tensor", "number"),
        (dict(initial_state=STATE.mT), ValueError, "initial_state", "[2, 2, 10, 6]", "[2, 2, 6, 10]"),
        (dict(initial_state=(STATE, STATE)), TypeError, "initial_state", "tuple", "tensor"),
        (dict(initial_state=(STATE, ones(2, 1, 2, 7)), normalize=True), ValueError, "initial_state's z", "[2, 1, 2, 7]", "[2, 1, 2, 6]"),
        (dict(mask="full"), ValueError, "mask", "'full'", "'causal'"),
        (dict(mask="block"), ValueError, "chunk_size", "None", "32"),
        (dict(chunk_size=48), ValueError, "chunk_size", "48", "64"),
        (dict(output_chunk_states=True), ValueError, "chunk_size", "None", "32"),
        (dict(cu_seqlens=offsets(0, 37)), ValueError, "q", "2", "1 with cu_seqlens"),
        (dict(cu_seqlens=[0, 37]), TypeError, "cu_seqlens", "list", "tensor"),
        (dict(cu_seqlens=ones(2)), TypeError, "cu_seqlens", "float32", "int32"),
    ],
    "solve_tril": [
        (dict(A=ones(21, 2, 16)), ValueError, "A", "[21, 2, 16]", "[B, T, H, BT]"),
        (dict(A=ones(2, 21, 2, 48)), ValueError, "A", "48", "16, 32 or 64"),
        (dict(chunk_indices=HALF), TypeError, "chunk_indices", "float16", "output_dtype"),
        (dict(output_dtype="fp16"), TypeError, "output_dtype", "'fp16'", "dtype"),
        (dict(output_dtype=torch.float64), ValueError, "output_dtype", "float64", "float32"),
        (dict(diagonal_blocks=None), TypeError, "diagonal_blocks", "None", "True"),
        (dict(cu_seqlens=offsets(0, 21)), ValueError, "A", "2", "1 with cu_seqlens"),
        (dict(A=ones(1, 21, 2, 16), cu_seqlens=offsets()), ValueError, "cu_seqlens", "empty", "one"),
    ],
    "sketched_linear": [
        (dict(x=ones()), ValueError, "x", "no dimensions", "inputs"),
        (dict(x=ones(5, 21)), ValueError, "S1s", "[2, 20, 6]", "[2, 21, 6]"),
        (dict(U1s=ones(2, 24, 6)), ValueError, "U1s", "[2, 24, 6]", "[2, 6, 24]"),
        (dict(U2s=ones(2, 20, 6, dtype=HALF)), TypeError, "U2s", "float16", "float32"),
        (dict(bias=ones(5, 24)), ValueError, "bias", "[5, 24]", "outputs"),
        (dict(precision=None), ValueError, "precision", "None", "'split'"),
    ],
    "gated_delta_rule": [
        (dict(k=ones(2, 21, 1, 23)), ValueError, "k", "[2, 21, 1, 23]", "[2, 21, 1, 22]"),
        (dict(v=ones(2, 21, 2, 10, dtype=HALF)), TypeError, "v", "float16", "float32"),
        (dict(v=ones(2, 21, 2, 513), initial_state=None), ValueError, "v", "513", "512"),
        (dict(q=ones(2, 21, 3, 22), k=ones(2, 21, 3, 22)), ValueError, "there", "2 value heads", "3 key heads"),
        (dict(g=ones(2, 21, 3)), ValueError, "g", "[2, 21, 3, 1]", "[2, 21, 2, 1]"),
        (dict(g=ones(2, 21, 2, 10)), ValueError, "g", "[2, 21, 2, 10]", "[2, 21, 2, 22]"),
        (dict(g=ones(2, 21, 2, 22), A_log=ones(2), dt_bias=ones(2)), ValueError, "dt_bias", "[2]", "[HV, K]"),
        (dict(lower_bound=-5), ValueError, "lower_bound", "given", "A_log too"),
        (dict(lower_bound=5), ValueError, "lower_bound", "5", "up to 0"),
        (dict(initial_state=ones(2, 2, 10, 22)), ValueError, "initial_state", "[2, 2, 10, 22]", "[2, 2, 22, 10]"),
        (dict(cu_seqlens=offsets(0, 21)), ValueError, "the batch size", "2", "1 with cu_seqlens"),
    ],
    "gated_delta_mixer": [
        (dict(qkv=ones(2, 21, 63)), ValueError, "qkv", "63", "as many for q as for k"),
        (dict(z=ones(2, 21, 20)), ValueError, "z", "[2, 21, 20]", "[B, T, HV, V]"),
        (dict(conv_weight=ones(63, 4)), ValueError, "conv_weight", "[63, 4]", "[64, 4]"),
        (dict(norm_weight=ones(11)), ValueError, "norm_weight", "[11]", "[10]"),
        (dict(key_heads=None), ValueError, "key_heads", "None", "whole number"),
    ],
    "gated_attention": [
        (dict(g=ones(21, 2)), ValueError, "g", "[21, 2]", "[B, T, HV]"),
        (dict(g=None), TypeError, "g", "None", "tensor"),
        (dict(slots=offsets(0, 1)), ValueError, "slots", "given", "state too"),
    ],
    "ssd": [
        (dict(C=ones(2, 21, 1, 23)), ValueError, "C", "[2, 21, 1, 23]", "[2, 21, 1, 22]"),
        (dict(D=ones(2, 11)), ValueError, "D", "[2, 11]", "[2, 10]"),
        (dict(dt_limit=0.1), TypeError, "dt_limit", "0.1", "(least, most)"),
        (dict(dt_limit=(2, 1)), ValueError, "dt_limit", "(2.0, 1.0)", "smaller first"),
        (dict(sequences=2), ValueError, "sequences", "given", "seq_idx too"),
    ],
    "ssd_mixer": [
        (dict(xBC=ones(2, 21, 63)), ValueError, "xBC", "63", "as many for B as for C"),
        (dict(z=ones(2, 21, 2, 10)), ValueError, "z", "[2, 21, 2, 10]", "[batch, T, channels]"),
        (dict(norm_groups=3), ValueError, "z", "20 channels", "3 groups"),
        (dict(groups=0), ValueError, "groups", "0", "whole number"),
    ],
    "selective_scan": [
        (dict(A=ones(11, 5)), ValueError, "A", "[11, 5]", "[10, 5]"),
        (dict(B=ones(10, 5)), ValueError, "B", "[10, 5]", "[batch, T, N]"),
        (dict(B=None), ValueError, "one of B and C", "None", "both, or neither"),
        (dict(B=ones(2, 21, 3, 5), C=ones(2, 21, 3, 5)), ValueError, "there are", "10 channels", "3 groups"),
        (dict(initial_state=ones(10, 5)), ValueError, "initial_state", "[10, 5]", "[sequences, channels, N]"),
    ],
    "causal_conv1d": [
        (dict(x=ones(21, 10)), ValueError, "x", "[21, 10]", "[B, T, D]"),
        (dict(weight=ones(11, 4)), ValueError, "weight", "[11, 4]", "[10, 4]"),
        (dict(initial_state=ones(2, 10, 2)), ValueError, "the state", "2 inputs", "width 4"),
        (dict(activation="relu"), ValueError, "activation", "'relu'", "'silu'"),
    ],
    "gated_rms_norm": [
        (dict(z=ones(2, 5, 11)), ValueError, "z", "[2, 5, 11]", "[2, 5, 10]"),
        (dict(weight=ones(11)), ValueError, "weight", "[11]", "[10]"),
        (dict(group_size=3), ValueError, "group_size", "3", "divisor"),
        (dict(eps=None), TypeError, "eps", "None", "number"),
    ],
}  # fmt: skip


def assert_refused(family, arguments, kind, name, was, expected):
    with pytest.raises(kind) as raised:
        getattr(ops, family)(**arguments)
    message = str(raised.value)
    assert message.startswith(f"{name} "), message
    assert was in message and expected in message.partition(";")[2], message


@pytest.fixture(scope="module", params=FAMILIES)
def cached(request):
    """A family, after a valid call of it."""
    getattr(ops, request.param)(**call(request.param))
    return request.param


def test_wrong_values_after_a_valid_call(cached):
    for change, *expectation in BAD[cached]:
        assert_refused(cached, call(cached) | change, *expectation)


@pytest.mark.parametrize("family", FAMILIES)
def test_wrong_values_when_gradients_are_wanted(family):
    for change, *expectation in BAD[family]:
        arguments = call(family)
        for name in tensor_names(arguments):
            arguments[name].requires_grad_()
        assert_refused(family, arguments | change, *expectation)


@pytest.mark.parametrize(
    "spoil, kind, was, expected",
    [
        (lambda it: it.double(), TypeError, "float64", "float32"),
        (lambda it: it.long(), TypeError, "int64", "float32"),
        (lambda it: it.cpu().numpy(), TypeError, "ndarray", "tensor"),
        (lambda it: it.to_sparse(), TypeError, "sparse", "dense"),
    ],
    ids=["float64", "int64", "numpy", "sparse"],
)
def test_each_tensor_of_a_wrong_kind(cached, spoil, kind, was, expected):
    arguments = call(cached)
    for name in tensor_names(arguments):
        spoiled = arguments | {name: spoil(arguments[name])}
        assert_refused(cached, spoiled, kind, name, was, expected)


def test_a_missing_tensor(cached):
    arguments = call(cached)
    first = tensor_names(arguments)[0]
    assert_refused(
        cached, arguments | {first: None}, TypeError, first, "None", "tensor"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_tensor_on_another_device(family):
    arguments = packed_call(family, 0, 48) if family in PACKED else call(family)
    for name in tensor_names(arguments)[1:]:
        moved = arguments | {name: arguments[name].to("meta")}
        assert_refused(family, moved, ValueError, name, "meta", DEVICE)


def test_chunk_states_of_packed_input():
    arguments = packed_call("linear_attention", 0, 48)
    arguments |= dict(chunk_size=16, output_chunk_states=True)
    assert_refused(
        "linear_attention", arguments, ValueError, "cu_seqlens", "given", "unpacked"
    )


def test_explain_refuses_what_the_operation_does():
    with pytest.raises(ValueError, match="dim is 9"):
        ops.explain("mul_sum", randn(2, 2), randn(2, 2), 9)
    with pytest.raises(ValueError, match="no operation 'mulsum'.*mul_sum"):
        ops.explain("mulsum")


@pytest.mark.host
def test_cpu_tensors_without_the_interpreter():
    script = """
import pytest, torch
from kernfit import ops
x, y, z = torch.ones(1, 16, 1, 16), torch.ones(16, 16), torch.ones(1, 16, 16)
for call in [
    lambda: ops.mul_sum(x, x),
    lambda: ops.diag_ssm(y, y, y, y),
    lambda: ops.linear_attention(x, x, x),
    lambda: ops.solve_tril(x),
    lambda: ops.sketched_linear(y, z, z, z, z),
]:
    pytest.raises(ValueError, call).match("is on cpu; expected a GPU.*TRITON_INTERPRET=1")
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
