"""`compat.fla` beside the installed fla-core.

Signatures are compared anywhere, and results on a GPU. FLA tunes each kernel at its first
call, so each function has a test of its own and one small shape. Each side may be a
thousandth from the truth.
"""

import importlib
import inspect

import pytest
import torch
from torch_calls import assert_close, flat, normal, offsets, outcome, positive

from kernfit.compat import fla

APART = 2e-3
RULES = "delta_rule gated_delta_rule gla kda linear_attn retention simple_gla".split()
# Where FLA keeps each function.
MODULES = {
    **{
        f"{form}_{it}": f"ops.{it}"
        for it in RULES
        for form in ("chunk", "fused_recurrent")
    },
    "fused_chunk_linear_attn": "ops.linear_attn",
    "solve_tril": "ops.utils.solve_tril",
    "causal_conv1d": "modules.causal_conv1d",
    "causal_conv1d_update": "modules.causal_conv1d",
    "rms_norm_gated": "modules.norm.fused_norm_gate",
}


def peer(name):
    """FLA's function of this name."""
    pytest.importorskip("fla")
    return getattr(importlib.import_module(f"fla.{MODULES[name]}"), name)


def both(name):
    torch.manual_seed(0)
    return getattr(fla, name), peer(name)


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        (it.name, it.default)
        for it in parameters
        if it.kind == it.POSITIONAL_OR_KEYWORD
    ]


@pytest.mark.host
@pytest.mark.parametrize("name", fla.__all__)
def test_the_signature_is_flas(name):
    assert defaults(getattr(fla, name)) == defaults(peer(name))


def compare(found, expected, apart=APART):
    assert [it.dtype for it in found] == [it.dtype for it in expected]
    assert_close(found, expected, apart)


def features():
    q, k, v = positive(1, 100, 2, 64), positive(1, 100, 2, 64), normal(1, 100, 2, 64)
    return q.half(), k.half(), v.half()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["chunk_linear_attn", "fused_chunk_linear_attn"])
def test_normalized_with_states(name):
    ours, theirs = both(name)
    args = *features(), None, (normal(1, 2, 64, 64), positive(1, 1, 2, 64)), True
    compare(flat(ours(*args)), flat(theirs(*args)))


@pytest.mark.gpu
def test_recurrent_in_reverse_with_gradients():
    def run(function):
        return outcome(
            lambda q, k, v, s: function(q, k, v, None, s, True, True, False, edges),
            tensors,
        )

    ours, theirs = both("fused_recurrent_linear_attn")
    tensors, edges = [*features(), normal(2, 2, 64, 64)], offsets(0, 37, 100).long()
    compare(run(ours), run(theirs))


@pytest.mark.gpu
def test_solve_tril():
    ours, theirs = both("solve_tril")
    A = (normal(1, 2, 3, 16, 16) / 8).tril(-1).flatten(2, 3).transpose(1, 2)
    A = A.contiguous()  # [1, 48, 2, 16]
    assert_close([ours(A)], [theirs(A)], 1e-5)


def delta_tokens(T=100):
    q, k, v = (normal(1, T, heads, 64).bfloat16() for heads in (1, 1, 2))
    return [q, k, v, normal(1, T, 2), normal(1, T, 2).bfloat16()]


GATES = dict(
    use_qk_l2norm_in_kernel=True,
    use_gate_in_kernel=True,
    use_beta_sigmoid_in_kernel=True,
    output_final_state=True,
    state_v_first=True,
)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_the_gated_delta_rule_with_its_gates_inside(form):
    ours, theirs = both(f"{form}_gated_delta_rule")
    q, k, v, g, beta = delta_tokens()
    options = GATES | dict(g=g, beta=beta, A_log=normal(2) - 3, dt_bias=normal(2))
    options |= dict(
        initial_state=normal(2, 2, 64, 64), cu_seqlens=offsets(0, 37, 100).long()
    )
    compare(flat(ours(q, k, v, **options)), flat(theirs(q, k, v, **options)), 1e-2)


@pytest.mark.gpu
def test_mixed_dtypes_and_a_beta_for_each_value_channel():
    functions = both("fused_recurrent_gated_delta_rule")
    q, k, v, g, _ = delta_tokens(T=2)
    options = dict(g=-g.abs(), beta=normal(1, 2, 2, 64).sigmoid())
    options |= dict(use_qk_l2norm_in_kernel=True, output_final_state=True)
    compare(*(flat(it(q.float(), k.float(), v.half(), **options)) for it in functions))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_the_delta_rule(form):
    ours, theirs = both(f"{form}_delta_rule")
    q, k, v, _, beta = delta_tokens()
    args = (
        q,
        k,
        v[:, :, :1],
        beta[:, :, :1].sigmoid(),
        None,
        normal(1, 1, 64, 64),
        True,
        True,
    )
    compare(flat(ours(*args)), flat(theirs(*args)), 1e-2)


@pytest.mark.gpu
def test_the_convolution_and_its_update():
    ours, theirs = both("causal_conv1d")
    x, weight, bias, cache = (
        normal(2, 70, 64),
        normal(64, 4),
        normal(64),
        normal(2, 64, 4),
    )
    args = x, weight, bias, x.flip(1), cache, True, "silu"
    compare(flat(ours(*args)), flat(theirs(*args)))
    updates = both("causal_conv1d_update")
    compare(
        *(
            flat(it(x[:, :1], cache.clone(), None, weight, bias, "silu"))
            for it in updates
        )
    )


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_the_gated_norm_with_gradients(activation):
    tensors = [normal(2, 9, 64), normal(2, 9, 64), normal(64), normal(64)]
    functions = both("rms_norm_gated")
    compare(
        *(
            outcome(lambda *args, it=it: it(*args, activation), tensors)
            for it in functions
        )
    )


@pytest.mark.gpu
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_kda_with_its_gates_inside(lower_bound):
    functions = both("fused_recurrent_kda")
    q, k, v, _, beta = delta_tokens()
    args = q, k, v, normal(1, 100, 2, 64), beta, normal(2) - 1, normal(128)
    options = GATES | dict(initial_state=normal(1, 2, 64, 64), lower_bound=lower_bound)
    compare(*(flat(it(*args, **options)) for it in functions), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, gate", [("gla", [(64,)]), ("simple_gla", [()]), ("retention", [])]
)
def test_gated_attention(name, gate):
    functions = both(f"fused_recurrent_{name}")
    args = [*normal(3, 1, 100, 2, 64), *(-positive(1, 100, 2, *it) / 8 for it in gate)]
    options = dict(initial_state=normal(1, 2, 64, 64), output_final_state=True)
    compare(*(flat(it(*args, **options)) for it in functions))
