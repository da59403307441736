"""The entry point of `gated_delta_mixer`."""

from typing import Any

import torch
from torch import Tensor

from .._shared.cache import Cache, new_cache
from .._shared.checks import flag, number
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel
from .._shared.recurrences import bound, count, scaled, with_channels
from .._shared.serving import CHECKS, describe_states, mix
from .._shared.signature import Arguments
from .unfused import unfused

__all__ = ["delta_cache", "gated_delta_mixer"]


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
    cache: Cache | None = None,
    fresh: Tensor | None = None,
    drafts: Tensor | None = None,
    accepted: Tensor | None = None,
    max_length: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    process_group: Any = None,
) -> Any:
    """All that lies between the projections of a Gated DeltaNet or KDA layer.

    `qkv` is `[B, T, 2 * H * K + HV * V]`, `z` and the result are `[B, T, HV, V]`, and `a` and
    `b` are `[B, T, HV]`. For KDA `a` is `[B, T, HV, K]`, and `z`'s `activation` is "sigmoid".

    `conv_state` and `state` come together. They are read, and then overwritten. With `slots`
    they are pools, of which sequence `i` uses row `slots[i]`; a slot outside them is padding.

    A server passes a `cache` in their place. `fresh` sequences start from zero. The last `drafts`
    tokens of each are tentative, and the next call says how many are `accepted`. `max_length`
    saves launches, and with `batch_invariant` a sequence's bits depend on no other.

    With `output_final_state` the result is `(y, final state)`, both with gradients.
    With `process_group`, its ranks hold a sequence's segments in order.
    """
    gates = beta_activation, precision, lower_bound, activation
    weights = conv_weight, A_log, dt_bias, norm_weight
    if process_group is not None:
        states = dict(conv_state=conv_state, state=state, slots=slots, cache=cache)
        served = dict(fresh=fresh, drafts=drafts, accepted=accepted, out=out)
        check_parallel(
            process_group, **states, **served, batch_invariant=batch_invariant or None
        )
        y, final = unfused(
            (qkv, z, a, b),
            weights,
            (key_heads, _key_size(qkv, z, count("key_heads", key_heads))),
            {"eps": eps, "activation": activation},
            {"cu_seqlens": cu_seqlens, "process_group": process_group},
            scale=scale,
            beta_activation=beta_activation,
            precision=precision,
            lower_bound=lower_bound,
            output_final_state=output_final_state,
        )
        return (y, final) if output_final_state else y
    options = key_heads, eps, scale, *gates, output_final_state
    y, final = mix(
        OPERATION,
        (*autocast(qkv, z), a, b),
        weights,
        (),
        options,
        conv_state,
        state,
        slots,
        cu_seqlens,
        cache,
        fresh,
        drafts,
        accepted,
        max_length,
        batch_invariant,
        out,
    )
    return (y, final) if output_final_state else y


def delta_cache(
    rows: int,
    key_heads: int,
    value_heads: int,
    K: int,
    V: int,
    *,
    width: int = 4,
    per_channel: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    max_drafts: int = 0,
    compact: bool = False,
    device: Any = None,
) -> Cache:
    """Empty states for `gated_delta_mixer`. `width` is the convolution's, and `dtype` the inputs'."""
    sizes = {
        "rows": rows,
        "key_heads": key_heads,
        "value_heads": value_heads,
        "K": K,
        "V": V,
    }
    return new_cache(
        sizes,
        width,
        flag("per_channel", per_channel),
        dtype,
        max_drafts,
        compact,
        device,
    )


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
    low_plane: Tensor | None,
    past_keys: Tensor | None,
    past_writes: Tensor | None,
    past_decays: Tensor | None,
    cursors: Tensor | None,
    fresh: Tensor | None,
    drafts: Tensor | None,
    accepted: Tensor | None,
    out: Tensor | None,
    key_heads: int,
    eps: float,
    scale: float | None,
    beta_activation: str,
    precision: str | None,
    lower_bound: float | None,
    activation: str,
    final_state: bool,
    prefills: int,
    batch_invariant: bool,
    max_drafts: int,
) -> Arguments:
    count("key_heads", key_heads)
    per_channel = a.ndim > 3
    g = with_channels("a", a, "B, T, HV", per_channel)
    bias = with_channels("dt_bias", dt_bias, "HV", per_channel)
    has_ranks = (
        qkv.ndim == 3 and z.ndim == 4
    )  # or else the checks name the one that has not
    K = _key_size(qkv, z, key_heads) if has_ranks else 1
    sizes = (
        (qkv.shape[2], *conv_weight.shape[1:], z.shape[2], K, z.shape[3])
        if has_ranks
        else ()
    )
    (past, pool, low_plane), states = describe_states(
        sizes,
        (past, pool, low_plane, past_writes),
        slots,
        prefills,
        batch_invariant,
        max_drafts,
    )
    served = [
        low_plane,
        past_keys,
        past_writes,
        past_decays,
        cursors,
        fresh,
        drafts,
        accepted,
    ]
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
        **states,
    }
    weights = [conv_weight, A_log, bias, norm_weight]
    return Arguments(
        [qkv, z, g, b, *weights, past, cu_seqlens, pool, slots, *served, out], values
    )


def _key_size(qkv: Tensor, z: Tensor, key_heads: int) -> int:
    of_values = z.shape[2] * z.shape[3]
    of_keys = qkv.shape[2] - of_values
    if of_keys < 0 or of_keys % (2 * key_heads):
        raise ValueError(
            f"qkv has {qkv.shape[2]} channels; expected the {of_values} of z, "
            f"and as many for q as for k in each of {key_heads} key heads"
        )
    return of_keys // (2 * key_heads)


OPERATION = Operation(__package__, describe, checks=CHECKS)
