"""The entry point of `gated_delta_mixer`."""

from typing import Any

from torch import Tensor

from .._shared.checks import flag, number
from .._shared.operation import Operation, autocast
from .._shared.recurrences import bound, count, pool_size, scaled, with_channels
from .._shared.signature import Arguments


def gated_delta_mixer(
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
    """All that lies between the projections of a Gated DeltaNet or KDA layer.

    `qkv` is `[B, T, 2 * H * K + HV * V]`, `z` and the result are `[B, T, HV, V]`, and `a` and
    `b` are `[B, T, HV]`. For KDA `a` is `[B, T, HV, K]`, and `z`'s `activation` is "sigmoid".

    `conv_state` and `state` come together. They are read, and then overwritten. With `slots`
    they are pools, of which sequence `i` uses row `slots[i]`; a slot outside them is padding.

    With `output_final_state` the result is `(y, final state)`, both with gradients.
    """
    gates = beta_activation, precision, lower_bound, activation
    y, final, _ = OPERATION(
        (
            *autocast(qkv, z),
            a,
            b,
            conv_weight,
            A_log,
            dt_bias,
            norm_weight,
            conv_state,
            cu_seqlens,
            state,
            slots,
        ),
        (key_heads, eps, scale, *gates, output_final_state),
    )
    return (y, final) if output_final_state else y


def describe(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    past: Tensor | None,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    key_heads: int,
    eps: float,
    scale: float | None,
    beta_activation: str,
    precision: str | None,
    lower_bound: float | None,
    activation: str,
    final_state: bool,
) -> Arguments:
    count("key_heads", key_heads)
    per_channel = a.ndim > 3
    g = with_channels("a", a, "B, T, HV", per_channel)
    bias = with_channels("dt_bias", dt_bias, "HV", per_channel)
    K = _key_size(qkv, z, key_heads) if qkv.ndim == 3 and z.ndim == 4 else 1
    values: dict[str, Any] = {
        "H": key_heads,
        "K": K,
        "eps": number("eps", eps),
        "scale": scaled(scale, K),
        "per_channel": per_channel,
        "activation": "silu" if activation == "swish" else activation,
        "beta_activation": beta_activation,
        "precision": precision,
        "final_state": flag("output_final_state", final_state),
        **bound(lower_bound),
        **pool_size(slots, pool, past),
    }
    weights = [conv_weight, A_log, bias, norm_weight]
    return Arguments([qkv, z, g, b, *weights, past, cu_seqlens, pool, slots], values)


def _key_size(qkv: Tensor, z: Tensor, key_heads: int) -> int:
    of_values = z.shape[2] * z.shape[3]
    of_keys = qkv.shape[2] - of_values
    if of_keys < 0 or of_keys % (2 * key_heads):
        raise ValueError(
            f"qkv has {qkv.shape[2]} channels; expected the {of_values} of z, "
            f"and as many for q as for k in each of {key_heads} key heads"
        )
    return of_keys // (2 * key_heads)


OPERATION = Operation(__package__, describe)
