"""Kernels whose results are the compiler's, in the interpreter and on a GPU alike."""

import pytest
import torch
import triton
import triton.language as tl
from conftest import DEVICE, GPU
from generating import python

from kernfit import ops  # which mends the interpreter
from kernfit.kernels._shared.private_triton import RETURNS_CONSTANTS


def results(kernel, *args):
    out = torch.full([8], 99, dtype=torch.int64, device=DEVICE)
    kernel[(1,)](out, *args)
    return [it for it in out.tolist() if it != 99]


@triton.jit
def loops(out, n, wide):
    for i in range(-3, -2):
        tl.store(out, i // 2)
    for j in tl.range(n, 0, step=-2, num_stages=2):
        tl.store(out + 1, j * 2**30)
    for k in range(wide, wide + 1):
        tl.store(out + 2, k.dtype.primitive_bitwidth)
    for m in tl.static_range(-3, -2):
        tl.store(out + 3, m // 2)


def test_a_loops_variable_is_a_tensor_unless_the_loop_is_static():
    assert results(loops, 2, 2**31) == [-1, -(2**31), 64, -2]


@triton.jit
def either(n):
    if n > 0:
        return -3
    else:
        return -5


@triton.jit
def constant():
    return -3


@triton.jit
def values(out, n, FLAG: tl.constexpr):
    a, b = -3, n
    tl.store(out, a // b)
    tl.store(out + 1, (-3 if n > 0 else -5) // 2)
    tl.store(out + 2, (-3 if FLAG else -5) // 2)
    tl.store(out + 3, either(n) // 2)
    tl.store(out + 4, constant() // 2)


def test_constants_become_tensors_where_the_compiler_makes_them():
    assert results(values, 2, True) == [-1, -1, -2, -1, -1 - RETURNS_CONSTANTS]


@triton.jit
def logic(out, n):
    i = tl.arange(0, 4)
    tl.store(out, tl.sum((i > 0 and i < 3).to(tl.int32)))
    tl.store(out + 1, tl.sum((i < 1 or i > 2 or False).to(tl.int32)))
    tl.store(out + 2, tl.sum((not i < 1).to(tl.int32)))
    tl.store(out + 3, min(n, -3) // 2)
    tl.store(out + 4, tl.sum(max(i, n, 1)))
    tl.store(out + 5, ((n > 0) + (n > 1)).to(tl.int32))
    _ = n < 0 and tl.atomic_add(out + 6, 1) > 0


@pytest.mark.filterwarnings("ignore:Logical operators", "ignore:builtin max")
def test_logic_and_extremes_work_on_each_element_and_skip_no_effect():
    assert results(logic, 2) == [2, 2, 3, -1, 9, 0, 100]


@triton.jit(do_not_specialize=["kept"])
def arguments(out, one, kept, truth, large):
    tl.store(out, (one - 4) // 2)
    tl.store(out + 1, (kept - 4) // 2)
    tl.store(out + 2, truth.dtype.primitive_bitwidth)
    tl.store(out + 3, -large * large)


def test_arguments_are_typed_as_in_a_compiled_launch():
    assert results(arguments, 1, 1, True, 2**31) == [-2, -1, 1, -(2**62)]


@triton.jit
def alike(out, a, b):
    tl.store(out, a * a)
    tl.store(out + 1, a * b)
    tl.store(out + 2, (a * 1).dtype.is_floating())
    tl.store(out + 3, (a * 1.0).dtype.is_floating())
    tl.store(out + 4, ((a > 0) + 1).dtype.primitive_bitwidth)
    tl.store(out + 5, ((a > 0) + True).dtype.primitive_bitwidth)


def test_operations_that_look_alike_keep_their_own_results():
    for a, b in (3, 5), (7, 2):
        assert results(alike, a, b) == [a * a, a * b, 0, 1, 32, 1]


UNAIDED = """
import sys, torch
from kernfit import ops
inputs = torch.load(sys.argv[1])
y, _ = ops.gated_delta_rule(*inputs)
torch.save([y, *torch.autograd.grad(y.sum(), inputs)], sys.argv[1])
assert not any(it.startswith("kernfit.harness") for it in sys.modules)
"""


@pytest.mark.skipif(GPU, reason="the speedups are the interpreter's")
def test_a_package_gives_the_same_bits_without_the_speedups(tmp_path):
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, 1, 20, 1, 16) / 4).bfloat16()
    tensors = q, k, v, -torch.rand(1, 20, 1), torch.rand(1, 20, 1)
    inputs, path = [it.clone().requires_grad_() for it in tensors], tmp_path / "io.pt"
    torch.save(inputs, path)
    python("-c", UNAIDED, path)
    y, _ = ops.gated_delta_rule(*inputs)
    expected = [y, *torch.autograd.grad(y.sum(), inputs)]
    torch.testing.assert_close(torch.load(path), expected, rtol=0, atol=0)
