"""`gated_delta_mixer` as a chain of the three references that it fuses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernfit.templates._declarations import serving_reference as serving
from kernfit.templates.causal_conv1d.reference import reference as convolution
from kernfit.templates.gated_attention.reference import as_called
from kernfit.templates.gated_delta_rule import reference as rule
from kernfit.templates.gated_rms_norm.reference import reference as norm

decoded = serving.decoded


def reference(
    qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, *weights: Tensor, **keywords: Any
) -> Any:
    return serving.served(_chain, (qkv, z, a, b), weights, **keywords)


def _chain(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    *,
    key_heads: int,
    eps: float = 1e-6,
    conv_state: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    beta_activation: str = "sigmoid",
    precision: str | None = None,
    lower_bound: float | None = None,
    activation: str = "silu",
    output_final_state: bool = False,
) -> Any:
    """Padding needs no care: either part makes it zero, and the others keep that."""
    rows: dict[str, Any] = {"slots": slots, "cu_seqlens": cu_seqlens}
    mixed, _ = convolution(
        qkv, conv_weight, activation="silu", state=conv_state, **rows
    )
    of_keys = mixed.shape[2] - z.shape[2] * z.shape[3]
    q, k = (
        mixed[..., :of_keys]
        .unflatten(2, (2, key_heads, of_keys // (2 * key_heads)))
        .unbind(2)
    )
    o, final = rule.reference(
        q,
        k,
        mixed[..., of_keys:].unflatten(2, z.shape[2:]),
        a,
        b,
        scale=scale,
        state=state,
        output_final_state=output_final_state,
        l2norm=True,
        A_log=A_log,
        dt_bias=dt_bias,
        beta_activation=beta_activation,
        lower_bound=lower_bound,
        **rows,
    )
    y = norm(o, z, norm_weight, eps=eps, activation=activation)
    return (y, final) if output_final_state else y


def fill(case: Any) -> dict[str, Tensor]:
    """Some heads forget in a few tokens, and some remember thousands."""
    return serving.fill(case) | {
        "A_log": torch.linspace(-1 if case.bounded else -6, 0, case.HV),
        "conv_weight": torch.randn(case.D, case.W) / 2,
    }


def hard(spread: float, rank: int, beta: float) -> Callable[[Any], dict[str, Tensor]]:
    def filled(case: Any) -> dict[str, Tensor]:
        qkv, keys = torch.randn(case.B, case.T, case.D), case.H * case.K
        qkv[..., keys : 2 * keys] = rule.alike(case, spread, rank).flatten(2)
        return rule.lasting(case, beta) | {"qkv": qkv}

    return filled


HARD_SAMPLES = {name: hard(*it) for name, it in rule.HARD_KINDS.items()}
HARD_SIZES = rule.HARD_SIZES


def arguments(case: Any) -> dict[str, Any]:
    same = "qkv z conv_weight norm_weight activation eps scale"
    return {name: getattr(case, name) for name in same.split()} | {
        "a": as_called(case, case.g),
        "b": case.beta,
        "key_heads": case.H,
        "out": case.out,
        **serving.arguments(case),
        **rule.gates(case),
        "precision": case.precision,
    }
