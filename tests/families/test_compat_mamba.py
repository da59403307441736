"""`compat.mamba`: its arguments mean what they mean to mamba-ssm 2.3."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from operation_calls import BF16, call, full, offsets, randn, reference

from kernfit.compat import mamba

SIGNATURES = {
    "mamba_chunk_scan_combined": "x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, "
    "initial_states=None, seq_idx=None, cu_seqlens=None, dt_softplus=False, "
    "dt_limit=(0.0, inf), return_final_states=False, return_varlen_states=False, "
    "state_dtype=None",
    "mamba_split_conv1d_scan_combined": "zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, "
    "initial_states=None, seq_idx=None, dt_limit=(0.0, inf), "
    "return_final_states=False, activation='silu', rmsnorm_weight=None, "
    "rmsnorm_eps=1e-06, outproj_weight=None, outproj_bias=None, headdim=None, "
    "ngroups=1, norm_before_gate=True, state_dtype=None",
    "mamba_inner_fn": "xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, "
    "out_proj_weight, out_proj_bias, A, B=None, C=None, D=None, delta_bias=None, "
    "B_proj_bias=None, C_proj_bias=None, delta_softplus=True, checkpoint_lvl=1, "
    "b_rms_weight=None, c_rms_weight=None, dt_rms_weight=None, b_c_dt_rms_eps=1e-06",
    "selective_scan_fn": "u, delta, A, B, C, D=None, z=None, delta_bias=None, "
    "delta_softplus=False, return_last_state=False",
    "rmsnorm_fn": "x, weight, bias, z=None, eps=1e-06, group_size=None, norm_before_gate=True",
    "selective_state_update": "state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, "
    "state_batch_indices=None",
}


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=1e-3)


@pytest.mark.host
def test_signatures():
    def written(name):
        parameters = inspect.signature(getattr(mamba, name)).parameters.values()
        return ", ".join(str(it.replace(annotation=it.empty)) for it in parameters)

    assert {name: written(name) for name in mamba.__all__} == SIGNATURES


def test_the_scan_by_position():
    given = call("ssd") | dict(dt_limit=(0.3, 1.0))
    tensors = [given[it] for it in "x dt A B C".split()]
    options = given["D"], given["z"], given["dt_bias"], given["initial_state"].mT
    y, final = mamba.mamba_chunk_scan_combined(
        *tensors, 256, *options, None, None, True, (0.3, 1.0), True
    )
    close((y, final.mT), reference("ssd")(**given))
    assert final.is_contiguous()


def halving(dtype=torch.float32, **options):
    """Two sequences of three tokens. The state is one number, which halves and gains 1."""
    one, A = full((1, 6, 1, 1), 1, dtype), full((1,), -math.log(2))
    found = mamba.mamba_chunk_scan_combined(
        one, one[..., 0], A, one, one, 64, **options
    )
    return [it.flatten().tolist() for it in found], found[-1].dtype


LABELS, EDGES = dict(seq_idx=offsets(0, 0, 0, 1, 1, 1)[None]), dict(
    cu_seqlens=offsets(0, 3, 6)
)


@pytest.mark.parametrize("packing", [LABELS, EDGES, LABELS | EDGES], ids=str)
def test_a_state_for_each_packed_sequence(packing):
    states = offsets(8, 16).float().view(2, 1, 1, 1)
    (y, final), _ = halving(initial_states=states, return_final_states=True, **packing)
    assert y == pytest.approx([5, 3.5, 2.75, 9, 5.5, 3.75], rel=1e-4)
    assert final == pytest.approx([2.75, 3.75], rel=1e-4)


@pytest.mark.parametrize("each", [False, True])
def test_a_rows_state_starts_its_first_sequence_and_ends_its_last(each):
    options = dict(
        return_final_states=True, return_varlen_states=each, **LABELS, **EDGES
    )
    found, dtype = halving(BF16, initial_states=full((1, 1, 1, 1), 8), **options)
    expected = [[5, 3.5, 2.75, 1, 1.5, 1.75], [1.75], [2.75, 1.75]][: 2 + each]
    assert found == [pytest.approx(it, rel=1e-4) for it in expected]
    assert dtype == (BF16 if each else torch.float32)


@pytest.mark.parametrize("form", ["tied", "each channel", "no heads"])
def test_a_step_on_a_pool(form):
    H, P, N = (1 if form == "no heads" else 2), 3, 5
    pool, x, z, B, C = (
        randn(3, H, P, N),
        randn(2, H, P),
        randn(2, H, P),
        randn(2, 1, N),
        randn(2, 1, N),
    )
    dt, A, D, bias = randn(2, H, P), -randn(H, P, N).abs(), randn(H, P), randn(H, P)
    if form == "tied":
        dt, D, bias = (it[..., :1].expand_as(it) for it in (dt, D, bias))
        A = A[:, :1, :1].expand_as(A)
    step, after = F.softplus(dt[0] + bias)[..., None], pool.clone()
    after[2] = pool[2] * (step * A).exp() + step * x[0, ..., None] * B[0]
    expected = ((after[2] * C[0]).sum(-1) + D * x[0]) * F.silu(z[0])
    args = [pool, x, dt, A.requires_grad_(), B, C, D, z, bias]
    args = [it.squeeze() if form == "no heads" else it for it in args]
    y = mamba.selective_state_update(*args, True, offsets(2, -1))
    assert y.shape == args[1].shape and not y[1].any()
    close((y[0].view(H, P), pool), (expected, after))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_the_norm(gated, first):
    x, z, weight = randn(3, 8), randn(3, 8), randn(8)
    gate = F.silu(z) if gated else 1
    normed = F.rms_norm((x if first else x * gate).view(3, 2, 4), [4], eps=1e-6).view(
        3, 8
    )
    found = mamba.rmsnorm_fn(x, weight, None, z if gated else None, 1e-6, 4, first)
    close(found, normed * weight * (gate if first else 1))


@pytest.mark.parametrize("states", [False, True], ids=["fused", "chained"])
def test_the_layer_with_an_mlp_beside_it_and_a_projection(states):
    given = call("ssd_mixer", B=1, H=2) | dict(
        seq_idx=(torch.arange(21) // 8).to(LABELS["seq_idx"])[None]
    )
    mlp, projection = randn(1, 21, 6), randn(7, 43)
    found = mamba.mamba_split_conv1d_scan_combined(
        torch.cat([mlp, given["z"], given["xBC"], given["dt"]], 2),
        *(given[it] for it in "conv_weight conv_bias dt_bias A D".split()),
        256,
        seq_idx=given["seq_idx"],
        return_final_states=states,
        rmsnorm_weight=given["norm_weight"],
        outproj_weight=projection,
        headdim=10,
        ngroups=2,
    )
    y = reference("ssd_mixer")(**given, gate_first=False, eps=1e-6)
    expected = torch.cat([F.silu(mlp[..., :3]) * mlp[..., 3:], y], 2) @ projection.T
    close(found[0] if states else found, expected)


def test_the_layer_without_a_norm_gates_the_scan():
    given = call("ssd", B=1)
    xBC = torch.cat([given[it].flatten(2) for it in "xBC"], 2)
    y, final = mamba.mamba_split_conv1d_scan_combined(
        torch.cat([given["z"].flatten(2), xBC, given["dt"]], 2),
        offsets(0, 1).float().expand(64, 2),
        None,
        *(given[it] for it in "dt_bias A D".split()),
        256,
        given["initial_state"].mT,
        return_final_states=True,
        activation=None,
        headdim=10,
    )
    close((y.view(1, 21, 2, 10), final.mT), reference("ssd")(**given))
