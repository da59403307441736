"""`compat.fla`: its signatures, defaults, states and options."""

import inspect

import pytest
import torch
from conftest import DEVICE
from torch_calls import (
    CALLS,
    TRUTH,
    assert_close,
    assert_same,
    flat,
    leaves,
    normal,
    outcome,
    wide,
)

from kernfit.compat import fla
from kernfit.compat.fla import chunk_linear_attn, fused_recurrent_linear_attn

PLAIN = CALLS["linear_attention"]
PACKED = CALLS["packed normalized attention with states"]
START = "q, k, v, scale=None, initial_state=None, output_final_state=False"
SIGNATURES = {
    "chunk_linear_attn": f"{START}, normalize=True, cu_seqlens=None",
    "fused_chunk_linear_attn": f"{START}, normalize=True, cu_seqlens=None",
    "fused_recurrent_linear_attn": f"{START}, reverse=False, normalize=False, "
    "cu_seqlens=None, out=None",
    "solve_tril": "A, cu_seqlens=None, chunk_indices=None, output_dtype=torch.float32, "
    "dot_precision=None, method=None, use_graph=False",
    "fused_recurrent_gated_delta_rule": "q, k, v, g=None, gk=None, gv=None, beta=None, "
    "scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False,"
    " use_gate_in_kernel=False, A_log=None, dt_bias=None, "
    "use_beta_sigmoid_in_kernel=False, "
    "allow_neg_eigval=False, state_v_first=False, "
    "cu_seqlens=None, **kwargs",
    "chunk_gated_delta_rule": "q, k, v, g, beta, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False,"
    " use_beta_sigmoid_in_kernel=False, "
    "allow_neg_eigval=False, state_v_first=False, "
    "cu_seqlens=None, cu_seqlens_cpu=None, "
    "chunk_indices=None, cp_context=None, "
    "return_intermediate_states=False, "
    "disable_recompute=False, use_graph=False, "
    "max_num_seqs=None, **kwargs",
    "fused_recurrent_delta_rule": "q, k, v, beta=None, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False,"
    " cu_seqlens=None",
    "chunk_delta_rule": "q, k, v, beta, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False,"
    " cu_seqlens=None, cu_seqlens_cpu=None, **kwargs",
    "chunk_kda": "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, "
    "use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, safe_gate=False, "
    "lower_bound=None, disable_recompute=False, return_intermediate_states=False,"
    " state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None,"
    " use_graph=False, max_num_seqs=None, **kwargs",
    "fused_recurrent_kda": "q, k, v, g, beta, A_log=None, dt_bias=None, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False, "
    "use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, "
    "allow_neg_eigval=False, lower_bound=None, state_v_first=False, "
    "cu_seqlens=None, **kwargs",
    "chunk_gla": "q, k, v, g, scale=None, initial_state=None, output_final_state=False, "
    "state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, "
    "return_intermediate_states=False",
    "fused_recurrent_gla": "q, k, v, gk=None, gv=None, scale=None, initial_state=None, "
    "output_final_state=False, reverse=False, state_v_first=False, "
    "cu_seqlens=None, out=None, **kwargs",
    "chunk_simple_gla": "q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, "
    "output_final_state=False, state_v_first=False, cu_seqlens=None, "
    "cu_seqlens_cpu=None, **kwargs",
    "fused_recurrent_simple_gla": "q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, "
    "output_final_state=False, reverse=False, state_v_first=False, "
    "cu_seqlens=None, out=None, **kwargs",
    "chunk_retention": "q, k, v, scale=None, initial_state=None, output_final_state=False, "
    "cu_seqlens=None, **kwargs",
    "fused_recurrent_retention": "q, k, v, scale=None, initial_state=None, output_final_state=False, "
    "reverse=False, state_v_first=False, cu_seqlens=None, out=None, **kwargs",
    "rms_norm_gated": "x, g, weight, bias, activation='swish', residual=None, "
    "prenorm=False, residual_in_fp32=False, eps=1e-06",
    "causal_conv1d": "x, weight=None, bias=None, residual=None, "
    "initial_state=None, output_final_state=False, "
    "activation=None, backend='triton', cu_seqlens=None, "
    "cu_seqlens_cpu=None, chunk_indices=None, "
    "cp_context=None, **kwargs",
    "causal_conv1d_update": "x, cache, residual=None, weight=None, bias=None, "
    "activation=None",
}


def packed(function, **options):
    return lambda q, k, v, s, z, edges: function(
        q, k, v, 0.3, (s, z), True, normalize=True, cu_seqlens=edges, **options
    )


@pytest.mark.host
def test_signatures():
    def written(name):
        parameters = inspect.signature(getattr(fla, name)).parameters.values()
        return ", ".join(str(it.replace(annotation=it.empty)) for it in parameters)

    assert {name: written(name) for name in fla.__all__} == SIGNATURES


@pytest.mark.parametrize("name", list(SIGNATURES)[:3])
def test_packed_sequences_with_a_pair_of_states(name):
    PACKED.check(packed(getattr(fla, name)))


def test_the_recurrent_form_does_not_normalize_and_no_state_is_none():
    PLAIN.check(fused_recurrent_linear_attn)
    assert fused_recurrent_linear_attn(*PLAIN.tensors())[1] is None


@pytest.mark.parametrize(
    "size, function",
    [(256, chunk_linear_attn), (128, fused_recurrent_linear_attn)],
)
def test_fp16_to_a_thousandth(size, function):
    torch.manual_seed(0)
    normalize = function is chunk_linear_attn
    q, k, v = normal(3, 1, 70, 1, size).half()
    tensors = [q.abs(), k.abs(), v] if normalize else [q, k, v]
    expected = outcome(
        lambda *it: TRUTH.linear_attention(*it, normalize=normalize), map(wide, tensors)
    )
    found = outcome(function, tensors)
    assert {it.dtype for it in found} == {torch.float16}
    assert_close(found, expected, 1e-3)


def test_either_half_of_a_state_may_be_missing():
    q, k, v, s, z, edges = PACKED.tensors()

    def attend(state):
        return flat(chunk_linear_attn(q, k, v, 0.3, state, True, cu_seqlens=edges))

    assert_same(attend((None, z)), attend((0 * s, z)))
    assert_same(attend((s, None)), attend((s, 0 * z)))
    assert_same(attend(s), attend((s, 0 * z)))


def test_reverse_sees_later_tokens():
    def truth(q, k, v):
        scores = torch.einsum("bthk,bshk->bhts", q, k).triu() * q.shape[-1] ** -0.5
        return torch.einsum("bhts,bshv->bthv", scores, v)

    found = outcome(
        lambda *it: fused_recurrent_linear_attn(*it, reverse=True), PLAIN.tensors()
    )
    assert_close(found, outcome(truth, map(wide, PLAIN.tensors())), 1e-4)


def test_reverse_keeps_packed_sequences_and_their_states_in_order():
    def truth(q, k, v, s, z, edges):
        order = torch.arange(q.shape[1])
        for start, stop in zip(edges[:-1], edges[1:], strict=True):
            order[start:stop] = order[start:stop].flip(0)
        turned = (it[:, order] for it in (q, k, v))
        o, state = packed(TRUTH.linear_attention)(*turned, s, z, edges)
        return o[:, order], state

    found = outcome(packed(fused_recurrent_linear_attn, reverse=True), PACKED.tensors())
    assert_close(found, outcome(truth, map(wide, PACKED.tensors())), 1e-4)


def test_out_is_filled_and_checked():
    q, k, v = PLAIN.tensors()
    out = torch.full_like(v, torch.nan)
    assert fused_recurrent_linear_attn(q, k, v, out=out)[0] is out
    assert_same([out], flat(PLAIN(q, k, v)))
    with pytest.raises(ValueError, match=r"out is \[1, 21, 2, 8\]"):
        fused_recurrent_linear_attn(q, k, v, out=q.clone())
    with pytest.raises(ValueError, match="inputs that need gradients"):
        fused_recurrent_linear_attn(*leaves([q, k, v]), out=out)


@pytest.mark.parametrize("precision", [None, "ieee", "tf32x3", "bf16x3"])
def test_solve_tril(precision):
    CALLS["packed inverses"].check(
        lambda A, edges: fla.solve_tril(
            A, edges, None, None, precision, "forward_substitution", True
        )
    )


@pytest.mark.host
def test_unknown_options_raise():
    (A,) = CALLS["solve_tril"].tensors()
    with pytest.raises(ValueError, match="dot_precision is 'fp8'; expected None, 'ie"):
        fla.solve_tril(A, dot_precision="fp8")
    with pytest.raises(ValueError, match="method is 'newton'"):
        fla.solve_tril(A, method="newton")
    with pytest.raises(TypeError, match="head_first"):
        chunk_linear_attn(*PLAIN.tensors(), head_first=True)
    with pytest.raises(TypeError, match="initial_state is tuple"):
        chunk_linear_attn(*PLAIN.tensors(), initial_state=(None, 3))


def test_they_compile_whole():
    def both(A, *tensors):
        attend = packed(fused_recurrent_linear_attn, reverse=True)
        return fla.solve_tril(A), attend(*tensors)

    tensors = [*CALLS["solve_tril"].tensors(), *PACKED.tensors()]
    fast = torch.compile(both, backend="aot_eager", fullgraph=True)
    assert_same(outcome(fast, tensors), outcome(both, tensors))


@pytest.mark.parametrize("name", ["chunk_linear_attn", "fused_recurrent_linear_attn"])
def test_normalized_attention_takes_mixed_dtypes(name):
    q, k, v = torch.rand(3, 1, 9, 2, 8, device=DEVICE) + 0.1
    q, v, attend = q.bfloat16(), v.half(), getattr(fla, name)
    o, _ = attend(q, k, v, normalize=True)
    wanted, _ = attend(q.float(), k, v.float(), normalize=True)
    assert o.dtype == q.dtype and torch.equal(o, wanted.bfloat16())
    with pytest.raises(TypeError, match="k has dtype float64"):
        attend(q, k.double(), v)
