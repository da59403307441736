"""`state` is read and overwritten in place, and `slots` chooses its rows."""

import pytest
import torch
from conftest import DEVICE, ROOT
from operation_calls import BF16, FP16, FP32, NAN, full, offsets

from kernfit import ops
from kernfit.config.reader import load_config
from kernfit.harness.cases import Case, typical_case
from kernfit.harness.loading import load_package
from kernfit.harness.sampling import leaves
from kernfit.harness.trial import Trial

INT64 = torch.int64


def attend(T, B=1, **options):
    """With q, k and v all 1, a state is one number that each token adds 1 to."""
    x = options.pop("x", full((B, T, 1, 1), 1.0))
    o, final = ops.linear_attention(x, x, x, 1.0, **options)
    return o.flatten().tolist(), final


def recur(u, **options):
    """Each step halves the state, and adds u."""
    one = full((1, 1), 1.0)
    return ops.diag_ssm(u, one / 2, one, one, **options)


def pool_of(*values, dims=3, dtype=FP32):
    return torch.tensor(values, dtype=dtype, device=DEVICE).view(-1, *[1] * dims)


def listed(tensor):
    return tensor.flatten().tolist()


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16])
def test_attention_continues_its_state(dtype):
    state = pool_of(7, dtype=dtype)
    assert attend(2, state=state) == ([8, 9], None)
    o, final = attend(1, state=state, output_final_state=True)
    assert (o, listed(state), listed(final), final.dtype) == ([10], [10], [10], FP32)


@pytest.mark.parametrize("outside", [-1, 3, 2**32 + 1])
def test_a_slot_outside_the_pool_is_padding(outside):
    slots = offsets(2, outside, dtype=INT64)
    x = pool_of(1, NAN)
    pool = pool_of(7, 7, 7)
    o, final = attend(1, x=x, state=pool, slots=slots, output_final_state=True)
    assert (o, listed(pool), listed(final)) == ([8, 0], [7, 7, 8], [8, 0])
    pool = pool_of(8, 8, 8, dims=2)
    y, final = recur(x[:, 0], state=pool, slots=slots, output_final_state=True)
    assert (listed(y), listed(pool), listed(final)) == ([5, 0], [8, 8, 5], [5, 0])


@pytest.mark.parametrize("L", [20, 600])
def test_padding_in_a_long_recurrence(L):
    u, pool = pool_of(1, NAN, dims=2).expand(2, 1, L), pool_of(5, 2, dims=2)
    y = recur(u, state=pool, slots=offsets(1, -1))
    torch.testing.assert_close(y, pool_of(2, 0, dims=2).expand_as(y))
    assert listed(y[1]) == [0] * L and listed(pool) == [5, pytest.approx(2)]


def test_packed_sequences_with_an_empty_and_a_padded_one():
    pool, edges = pool_of(10, 20, 30), offsets(0, 0, 2, 3, 4)
    o, _ = attend(5, state=pool, slots=offsets(1, 2, -1, 0), cu_seqlens=edges)
    assert (o, listed(pool)) == ([31, 32, 0, 11, 0], [11, 20, 32])


def test_a_normalized_state_is_a_pair():
    state, z = pool_of(1, 5), pool_of(1, 2)
    o, _ = attend(1, state=(state, z), slots=offsets(1), normalize=True)
    assert (o, listed(state), listed(z)) == ([2], [1, 6], [1, 3])


def test_a_pool_with_its_values_first():
    pool = torch.zeros(2, 1, 3, 2, device=DEVICE)  # [rows, H, V, K]
    k, v = pool_of(1, 2).view(1, 1, 1, 2), pool_of(1, 10, 100).view(1, 1, 1, 3)
    ops.linear_attention(k, k, v, state=pool.mT, slots=offsets(1))
    assert listed(pool) == [0] * 6 + [1, 2, 10, 20, 100, 200]


@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 2), (2,)])
def test_complex_modes_and_inputs_without_a_batch(shape):
    one = torch.ones(1, 1, dtype=torch.complex64, device=DEVICE)
    state, pool = 2 * one.view(*shape[:-2], 1, 1), 2 * one.repeat(2, 1, 1)
    for options in (dict(state=state), dict(state=pool, slots=offsets(1))):
        y = ops.diag_ssm(full(shape, 1.0), 1j * one, one, one, **options)
        assert listed(y) == [1, -1]
    assert (listed(state), listed(pool)) == ([-1 + 1j], [2, -1 + 1j])


def test_no_tokens_change_nothing():
    state = pool_of(7)
    assert attend(0, state=state)[0] == listed(
        recur(full((1, 1, 0), 1.0), state=state[0])
    )
    assert attend(1, B=0, state=state, slots=offsets()) == ([], None)
    assert listed(state) == [7]


SOURCES = {it.name: it for it in load_config(ROOT / "kernels.toml").sources}
ATTENTION = dict(dtype="float32", B=1, H=1, K=5, V=70, pool_size=5, normalize=True)
SWEEPS = ["sweep_sums", "hold", "sweep"]
PATHS = [
    ("linear_attention", ATTENTION | dict(T=530, pooled=False), SWEEPS),
    ("linear_attention", ATTENTION | dict(T=530, packed=True, edges=5), SWEEPS),
    ("linear_attention", ATTENTION | dict(T=150, B=2, normalize=False), SWEEPS[1:]),
    ("linear_attention", ATTENTION | dict(T=1, B=3), ["sweep"]),
    ("diag_ssm", dict(batch=3, H=2, N=300, L=3, pool_size=4), ["step"]),
    ("diag_ssm", dict(batch=18, H=1, N=5, L=70, pool_size=20), ["sweep"]),
    ("diag_ssm", dict(batch=2, H=1, N=5, L=4300, pool_size=3), ["scan"]),
]


def trial_of(family, values, device=DEVICE):
    source, given = SOURCES[family], dict(in_place=True, pooled=True) | values
    case = Case(typical_case(source.spec, {}, given).values, "gaps")
    return Trial(load_package(ROOT / "generated"), source, {}, case, device)


def kernels(trial):
    gpu = trial.package.runtime("gpu").Gpu("sm_90, untuned", 132, 99 * 1024)
    outcome = trial.run("generic", gpu)
    return outcome, [it.kernel.fn.__name__ for it in outcome.runner.plan.launches]


@pytest.mark.parametrize("family, values, expected", PATHS)
def test_each_path_is_right_and_free_of_races(family, values, expected):
    trial = trial_of(family, values)
    outcome, launched = kernels(trial)
    assert launched == expected and not trial.strays(outcome)
    for name, (error, allowed) in trial.errors(outcome).items():
        assert error <= allowed, name


@pytest.mark.host
def test_a_packed_decoding_step_is_one_launch():
    values = ATTENTION | dict(T=256, packed=True, edges=257)
    assert kernels(trial_of("linear_attention", values, "meta"))[1] == ["sweep"]


@pytest.mark.gpu
@pytest.mark.parametrize("slot_dtype", [torch.int32, INT64])
def test_a_slot_beyond_32_bit_offsets(slot_dtype):
    rows = 2**31 // (128 * 128) + 2
    pool = torch.empty(rows, 1, 128, 128, dtype=BF16, device=DEVICE)
    pool[:2], pool[-2:] = 3, 7
    slots, x = offsets(rows - 1, dtype=slot_dtype), full((1, 1, 1, 128), 1.0, BF16)
    o, _ = ops.linear_attention(x, x, x, 1 / 128, state=pool, slots=slots)
    assert o.unique().tolist() == pool[-1].unique().tolist() == [8]
    one = full((128, 128), 1.0)
    u = full((1, 128, 1), 1.0)
    y = ops.diag_ssm(u, one / 2, one, one / 128, state=pool[:, 0], slots=slots)
    assert y.unique().tolist() == pool[-1].unique().tolist() == [5]
    assert pool[:2].unique().tolist() == [3] and pool[-2].unique().tolist() == [7]


@pytest.mark.gpu
def test_a_trial_has_the_same_numbers_on_a_gpu_as_on_a_cpu():
    family, values, _ = PATHS[0]
    on_gpu, on_cpu = (
        dict(leaves(trial_of(family, values, it).arguments)) for it in ("cuda", "cpu")
    )
    torch.testing.assert_close(
        on_gpu, on_cpu, rtol=0, atol=0, equal_nan=True, check_device=False
    )
