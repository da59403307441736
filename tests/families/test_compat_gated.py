"""The drop-in names of the gated layers: their arguments reach the operations as the peers mean them."""

import pytest
import torch
import torch.nn.functional as F
from operation_calls import BF16, FP32, call, offsets, randn, reference

from kernfit.compat import causal_conv1d as conv
from kernfit.compat import fla


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    "name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
)
def test_gates_in_the_kernel_and_a_state_with_its_values_first(name):
    given, A_log, dt_bias = call("gated_delta_rule"), randn(2), randn(2)
    q, k, v, a, b, state = (given[it] for it in "q k v g beta initial_state".split())
    o, final = getattr(fla, name)(
        q,
        k,
        v,
        g=a,
        beta=b,
        initial_state=state.mT.contiguous(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        state_v_first=True,
    )
    given |= dict(g=-A_log.exp() * F.softplus(a + dt_bias), beta=2 * b.sigmoid())
    close((o, final.mT), reference("gated_delta_rule")(**given))


@pytest.mark.parametrize("name", ["chunk_delta_rule", "fused_recurrent_delta_rule"])
def test_the_rule_without_a_decay_by_position(name):
    given = call("gated_delta_rule") | dict(g=None, scale=0.5)
    order = "q k v beta scale initial_state output_final_state l2norm".split()
    close(
        getattr(fla, name)(*map(given.get, order)),
        reference("gated_delta_rule")(**given),
    )


def test_beta_defaults_to_one_and_A_log_needs_its_switch():
    given = call("gated_delta_rule", T=3)
    q, k, v = (given[it] / 8 for it in "qkv")
    o, final = fla.fused_recurrent_gated_delta_rule(q, k, v, A_log=randn(2))
    close(
        (o, final),
        reference("gated_delta_rule")(q, k, v, None, torch.ones_like(given["g"])),
    )


@pytest.mark.parametrize(
    "name, option",
    [
        ("chunk_gated_delta_rule", "cp_context"),
        ("chunk_gated_delta_rule", "return_intermediate_states"),
        ("chunk_gated_delta_rule", "head_first"),
        ("fused_recurrent_gated_delta_rule", "gv"),
    ],
)
def test_what_cannot_be_honoured_raises(name, option):
    given = call("gated_delta_rule")
    with pytest.raises(NotImplementedError, match=option):
        getattr(fla, name)(
            **{it: given[it] for it in "q k v g beta".split()}, **{option: True}
        )


def plain(x, weight, bias):
    """On [B, D, T]."""
    total = F.conv1d(
        x.double(),
        weight.double()[:, None],
        bias.double(),
        padding=3,
        groups=len(weight),
    )
    return F.silu(total[..., : x.shape[-1]]).float()


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return randn(2, 6, 12), randn(6, 4), randn(6)


def test_a_convolution_continues_from_its_last_three_inputs(layer):
    x, weight, bias = layer
    out = torch.empty_like(x[..., :3])
    early, state = conv.causal_conv1d_fn(
        x[..., :5], weight, bias, None, None, True, out, "silu"
    )
    assert state is out and state.equal(x[..., 2:5])
    middle = conv.causal_conv1d_fn(
        x[..., 5:], weight, bias, None, state, activation="swish"
    )
    close(torch.cat([early, middle], 2), plain(*layer))

    weight.requires_grad_()
    one = conv.causal_conv1d_update(x[..., 5], state, weight, bias, "silu")
    rest = conv.causal_conv1d_update(x[..., 6:], state, weight, bias, "silu")
    close(torch.cat([one[..., None], rest], 2), middle)


def test_seq_idx_separates_sequences_and_marks_padding(layer):
    x, weight, bias = layer
    labels = offsets(*[0] * 5, *[1] * 5, -1, -1).expand(2, -1)
    parts = [plain(it, weight, bias) for it in x.split(5, 2)]
    found = conv.causal_conv1d_fn(x, weight, bias, labels, activation="silu")
    close(found, torch.cat([*parts[:2], 0 * parts[2]], 2))


def test_a_circular_state_is_refused(layer):
    x, weight, _ = layer
    with pytest.raises(NotImplementedError, match="cache_seqlens"):
        conv.causal_conv1d_update(
            x[..., 0], x[..., :4], weight, cache_seqlens=offsets(0, 0)
        )


@pytest.mark.parametrize("shape", [(2, 6), (2, 1, 6), (1, 2, 6)])
def test_flas_update_takes_a_token_for_each_row(layer, shape):
    x, weight, bias = layer
    _, cache = fla.causal_conv1d(x.mT[:, :11], weight, bias, output_final_state=True)
    token = x[..., 11].reshape(shape)
    y, same = fla.causal_conv1d_update(token, cache, token, weight, bias, "silu")
    assert same is cache and cache.equal(x[..., 8:])
    close(y, plain(*layer)[..., 11].view(shape) + token)


def test_a_norm_with_a_residual():
    x, gate, weight, residual = (
        randn(3, 8, dtype=BF16),
        randn(3, 8),
        randn(8),
        randn(3, 8),
    )
    y, total = fla.rms_norm_gated(x, gate, weight, None, "sigmoid", residual, True)
    assert (y.dtype, total.dtype) == (BF16, FP32) and total.equal(x + residual)
    torch.testing.assert_close(
        y, (F.rms_norm(total, [8], weight, 1e-6) * gate.sigmoid()).to(BF16)
    )


@pytest.mark.parametrize(
    "name, has_A_log, lower_bound",
    [
        ("chunk_kda", True, None),
        ("chunk_kda", False, -5),
        ("fused_recurrent_kda", True, -3),
    ],
)
def test_the_gates_of_kda(name, has_A_log, lower_bound):
    given, a, dt_bias = call("gated_delta_rule", B=1), randn(1, 21, 2, 22), randn(44)
    A_log = randn(2) * has_A_log
    found = getattr(fla, name)(
        *(given[it] for it in "qkv"),
        a,
        given["beta"],
        initial_state=given["initial_state"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=A_log if has_A_log else None,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
    )
    rate, a = A_log.exp()[:, None], a + dt_bias.view(2, 22)
    g = lower_bound * (rate * a).sigmoid() if lower_bound else -rate * F.softplus(a)
    close(found, reference("gated_delta_rule")(**given | {"g": g}))


def test_a_decay_for_each_head_and_one_for_each_channel_add_up():
    given, gk = call("gated_delta_rule", T=3), -randn(2, 3, 2, 22).abs()
    q, k, v, g, beta = (given[it] / 8 for it in "q k v g beta".split())
    found = fla.fused_recurrent_gated_delta_rule(q, k, v, g, gk, None, beta)
    close(found, reference("gated_delta_rule")(q, k, v, gk + g[..., None], beta))


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(
    "kind", ["gla", "simple_gla", "lightning", "none", "retention"]
)
def test_the_decays_of_attention(kind, form):
    given = call("gated_attention", B=1, T=4)
    by_token, by_head = given["g"][..., 0], given["g"][0, 0, :, 0]
    name, decays, g = {
        "gla": ("gla", [given["g"]], given["g"]),
        "simple_gla": ("simple_gla", [by_token], by_token),
        "lightning": ("simple_gla", [None, by_head], by_head),
        "none": ("simple_gla", [], by_head * 0),
        "retention": ("retention", [], (offsets(31, 63) / offsets(32, 64)).log()),
    }[kind]
    state, turned = given["initial_state"], kind != "retention"
    o, final = getattr(fla, f"{form}_{name}")(
        *(given[it] for it in "qkv"),
        *decays,
        initial_state=state.mT if turned else state,
        output_final_state=True,
        **{"state_v_first": True} if turned else {},
    )
    close(
        (o, final.mT if turned else final),
        reference("gated_attention")(**given | {"g": g}),
    )


@pytest.mark.parametrize("option", ["gv", "reverse", "out"])
def test_what_attention_cannot_honour_raises(option):
    given = call("gated_attention")
    with pytest.raises(NotImplementedError, match=option):
        fla.fused_recurrent_gla(*(given[it] for it in "qkvg"), **{option: True})
