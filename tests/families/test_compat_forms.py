"""The drop-in names treat keywords, mixed dtypes and layouts as their peers do."""

import pytest
import torch
import torch.nn.functional as F
from operation_calls import BF16, FP16, FP32, call, offsets, randn, reference

from kernfit.compat import causal_conv1d as conv
from kernfit.compat import fla, mamba

KINDS = "gated_delta_rule kda delta_rule gla simple_gla retention linear_attn".split()
NAMES = [f"{form}_{it}" for it in KINDS for form in ("chunk", "fused_recurrent")]


def close(found, expected, error=2e-4):
    torch.testing.assert_close(found, expected, rtol=error, atol=error)


def arguments(name):
    """The least that one of FLA's recurrences takes."""
    torch.manual_seed(0)
    given = {it: randn(1, 2, 1, 4).abs() / 2 for it in "qkv"}
    by_channel = -randn(1, 2, 1, 4).abs()
    if "delta" in name or "kda" in name:
        given["beta"] = randn(1, 2, 1).sigmoid()
    if "kda" in name or name == "chunk_gla":
        given["g"] = by_channel
    elif "gated" in name:
        given["g"] = by_channel[..., 0]
    return given


@pytest.mark.parametrize(
    "name, keyword",
    [
        ("fused_recurrent_gla", "g"),
        ("fused_recurrent_gla", "head_first"),
        ("fused_recurrent_simple_gla", "gk"),
        ("fused_recurrent_retention", "g_gamma"),
        ("fused_recurrent_gated_delta_rule", "head_first"),
        ("fused_recurrent_gated_delta_rule", "ssm_state_indices"),
        ("fused_recurrent_gated_delta_rule", "use_cache"),
        ("fused_recurrent_delta_rule", "g"),
        ("chunk_gla", "gk"),
    ],
)
def test_a_keyword_that_fla_refuses(name, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword.*{keyword}"):
        getattr(fla, name)(**arguments(name), **{keyword: True})


@pytest.mark.parametrize(
    "name, keyword",
    [
        ("chunk_gated_delta_rule", "gk"),
        ("chunk_gated_delta_rule", "lower_bound"),
        ("chunk_kda", "head_first"),
        ("fused_recurrent_kda", "ssm_state_indices"),
        ("fused_recurrent_kda", "inplace_final_state"),
        ("chunk_delta_rule", "g"),
        ("chunk_simple_gla", "transpose_state_layout"),
        ("chunk_retention", "state_v_first"),
    ],
)
def test_of_the_keywords_that_fla_ignores_only_a_lost_option_is_refused(name, keyword):
    function, given = getattr(fla, name), arguments(name)
    with pytest.raises(NotImplementedError, match=keyword):
        function(**given, **{keyword: True})
    harmless = {keyword: False, "use_cache": True, "chunk_size": 64}
    assert function(**given, **harmless)[0].equal(function(**given)[0])


@pytest.mark.parametrize(
    "name", [*NAMES[:4], "fused_recurrent_gla", "fused_recurrent_retention"]
)
def test_the_older_name_of_state_v_first(name):
    function, state = getattr(fla, name), randn(1, 1, 4, 4)
    given = arguments(name) | {"transpose_state_layout": True}
    close(
        function(**given, initial_state=state.mT.contiguous())[0],
        function(**arguments(name), initial_state=state)[0],
    )
    with pytest.raises(ValueError, match="both given"):
        function(**given, state_v_first=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_recurrence_on_mixed_dtypes(name):
    function, given = getattr(fla, name), arguments(name)
    given |= {"q": given["q"].to(BF16), "v": given["v"].to(FP16)}
    as_v = "fused_recurrent_gated_delta_rule", "fused_recurrent_kda", "chunk_gla"
    o, _ = function(**given)
    expected, _ = function(**{key: it.float() for key, it in given.items()})
    assert o.dtype == (FP16 if name in as_v else BF16) and o.equal(expected.to(o.dtype))


@pytest.mark.parametrize("kind", ["gated_delta_rule", "kda", "delta_rule"])
def test_a_beta_for_each_value_channel(kind):
    given = call("gated_delta_rule", B=1, T=2, K=4, V=3)
    q, k, v, state = (given[it] for it in "q k v initial_state".split())
    beta, g = randn(1, 2, 2, 3).sigmoid(), None
    options = dict(beta=beta, initial_state=state, output_final_state=True)
    if kind != "delta_rule":
        a, A_log = randn(1, 2, 2, *[4] * (kind == "kda")), randn(2)
        bias = randn(*a.shape[2:])
        g = -A_log.exp().view(2, *[1] * (a.ndim - 3)) * F.softplus(a + bias)
        options |= dict(g=a, use_gate_in_kernel=True, A_log=A_log, dt_bias=bias)
    o, final = getattr(fla, f"fused_recurrent_{kind}")(
        q, k, v, use_qk_l2norm_in_kernel=True, **options
    )
    for c in range(3):
        column = reference("gated_delta_rule")(**given | {"g": g, "beta": beta[..., c]})
        close([o[..., c], final[..., c]], [it[..., c] for it in column])
    with pytest.raises(ValueError, match=r"beta has shape \[1, 2, 2, 3\]"):
        getattr(fla, f"chunk_{kind}")(q, k, v, **options)


def test_kdas_rate_is_one_without_A_log():
    given = arguments("fused_recurrent_kda")
    close(
        fla.fused_recurrent_kda(**given, use_gate_in_kernel=True)[0],
        fla.fused_recurrent_kda(**given | {"g": -F.softplus(given["g"])})[0],
    )


def mamba_step(tied):
    """A state and what follows it, up to `z`."""
    torch.manual_seed(0)
    dt, A = randn(2, 2, 3).abs(), -randn(2, 3, 4).abs()
    if tied:
        dt, A = dt[..., :1].expand_as(dt), A[:, :1, :1].expand_as(A)
    B, C = randn(2, 1, 4), randn(2, 1, 4)
    return randn(2, 2, 3, 4), randn(2, 2, 3), dt, A, B, C, randn(2, 3), randn(2, 2, 3)


@pytest.mark.parametrize("tied", [True, False])
def test_mambas_step_has_the_dtype_and_layout_of_x(tied):
    state, x, *others = mamba_step(tied)
    x, after = x.half().mT.contiguous().mT, state.clone()
    y = mamba.selective_state_update(state, x, *others)
    expected = mamba.selective_state_update(after, x.float().contiguous(), *others)
    assert (y.dtype, y.stride()) == (FP16, x.stride()) and expected.is_contiguous()
    close((y.float(), state), (expected, after), 1e-3)


def test_mamba_1s_step_refuses_an_input_that_lies_in_the_state():
    state, _, *others = mamba_step(tied=False)
    before = state.clone()
    with pytest.raises(ValueError, match="x shares memory with state"):
        mamba.selective_state_update(state, state[..., 0], *others)
    assert torch.equal(state, before)


def test_mambas_scan_on_mixed_dtypes():
    given = call("ssd", B=1, T=2, K=4, V=4)
    x, C, packing = given["x"].half(), given["C"].bfloat16(), offsets(0, 1, 2)

    def scan(x, C):
        tensors = x, given["dt"], given["A"], given["B"], C
        return mamba.mamba_chunk_scan_combined(
            *tensors, 64, z=given["z"], cu_seqlens=packing, return_varlen_states=True
        )

    y, states = scan(x.float(), C.float())
    close(scan(x, C), (y.half(), states.bfloat16()), 0)


def test_flas_convolution_gives_the_dtype_of_x():
    x, weight, residual = randn(2, 1, 3, dtype=FP16), randn(3, 2), randn(2, 1, 3)
    cache = randn(2, 3, 2)
    expected = (cache[..., 1] * weight[:, 0])[:, None] + x * weight[:, 1] + residual
    y, final = fla.causal_conv1d(x, weight, None, residual, cache, True)
    stepped, _ = fla.causal_conv1d_update(x, cache, residual, weight)
    close((y, stepped, final), (expected.half(), expected.half(), cache.half()), 1e-3)
    assert cache.dtype == FP32


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels innermost": lambda x: x.mT.contiguous().mT,
    "half of a projection": lambda x: torch.cat([x, x], 1)[:, :3],
    "batch inside channels": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_convolutions_result_is_laid_out_as_x(layout):
    x, weight = LAYOUTS[layout](randn(2, 3, 5)), randn(3, 2)
    expected = F.pad(x, (1, -1)) * weight[:, :1] + x * weight[:, 1:]
    y = conv.causal_conv1d_fn(x, weight)
    stepped = conv.causal_conv1d_update(x, 0 * randn(2, 3, 1), weight)
    assert y.stride() == stepped.stride() == torch.empty_like(x).stride()
    close((y, stepped), (expected, expected))


def test_layouts_and_mixed_dtypes_compile_with_gradients():
    def model(x, weight, q):
        y = conv.causal_conv1d_fn(x, weight)
        return y, fla.chunk_retention(q.half(), q, q, use_cache=True)[0]

    torch.compiler.reset()
    fast = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    tensors = randn(2, 3, 5).requires_grad_(), randn(3, 2), randn(1, 2, 1, 4)
    found, expected = fast(*tensors), model(*tensors)
    assert found[0].is_contiguous()
    close(found, expected)
    close(*(torch.autograd.grad(it[0].sum(), tensors[0]) for it in (found, expected)))
