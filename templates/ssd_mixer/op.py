"""The entry point of `ssd_mixer`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._shared.cache import Cache, new_cache
from .._shared.checks import flag, number
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel
from .._shared.recurrences import (
    adding_channels,
    count,
    for_each_channel,
    limits,
    step_sizes,
)
from .._shared.serving import CHECKS, describe_states, mix
from .._shared.signature import Arguments
from .unfused import unfused

__all__ = ["ssd_cache", "ssd_mixer"]


def ssd_mixer(
    xBC: Tensor,
    z: Tensor,
    dt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    *,
    groups: int = 1,
    norm_groups: int | None = None,
    gate_first: bool = True,
    eps: float = 1e-5,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    conv_state: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    precision: str | None = None,
    A_is_log: bool = False,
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
    """All that lies between the projections of a Mamba-2 layer.

    `xBC` is `[batch, T, heads * P + 2 * groups * N]`, `z` and the result are
    `[batch, T, heads * P]`, and `dt` is `[batch, T, heads]`. The norm has `norm_groups`, by
    default as many as the scan. With `A_is_log` the rate is `-exp(A)`, as layers store it.

    `conv_state` and `state` come together. They are read, and then overwritten. With `slots`
    they are pools, of which sequence `i` uses row `slots[i]`; a slot outside them is padding.

    A server passes a `cache` in their place. `fresh` sequences start from zero. The last `drafts`
    tokens of each are tentative, and the next call says how many are `accepted`. `max_length`
    saves launches, and with `batch_invariant` a sequence's bits depend on no other.

    With `output_final_state` the result is `(y, final state)`, both with gradients.
    With `process_group`, its ranks hold a sequence's segments in order.
    """
    weights = conv_weight, conv_bias, A, D, dt_bias, norm_weight
    norm = groups if norm_groups is None else norm_groups, gate_first, eps
    if process_group is not None:
        states = dict(conv_state=conv_state, state=state, slots=slots, cache=cache)
        served = dict(fresh=fresh, drafts=drafts, accepted=accepted, out=out)
        check_parallel(
            process_group,
            **states,
            **served,
            seq_idx=seq_idx,
            batch_invariant=batch_invariant or None,
        )
        size = z.shape[-1] // count("norm_groups", norm[0])
        y, final = unfused(
            (xBC, z, dt),
            (*weights[:2], -A.float().exp() if A_is_log else A, *weights[3:]),
            count("groups", groups),
            {"eps": eps, "gate_first": gate_first, "group_size": size},
            {"cu_seqlens": cu_seqlens, "process_group": process_group},
            dt_limit=dt_limit,
            precision=precision,
            output_final_state=output_final_state,
        )
        return (y, final) if output_final_state else y
    options = groups, *norm, *limits(dt_limit), precision, A_is_log, output_final_state
    y, final = mix(
        OPERATION,
        (*autocast(xBC, z), dt),
        weights,
        (seq_idx,),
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


def ssd_cache(
    rows: int,
    groups: int,
    heads: int,
    N: int,
    P: int,
    *,
    width: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    max_drafts: int = 0,
    compact: bool = False,
    device: Any = None,
) -> Cache:
    """Empty states for `ssd_mixer`. `width` is the convolution's, and `dtype` the inputs'."""
    sizes = {"rows": rows, "groups": groups, "heads": heads, "N": N, "P": P}
    return new_cache(sizes, width, False, dtype, max_drafts, compact, device)


def describe(
    xBC: Tensor,
    z: Tensor,
    dt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    A: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    past: Tensor | None,
    seq_idx: Tensor | None,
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
    groups: int,
    norm_groups: int,
    gate_first: bool,
    eps: float,
    dt_min: float,
    dt_max: float,
    precision: str | None,
    A_is_log: bool,
    final_state: bool,
    prefills: int,
    batch_invariant: bool,
    max_drafts: int,
) -> Arguments:
    for name, it in {"xBC": xBC, "z": z, "dt": dt}.items():
        if it.ndim != 3:
            raise ValueError(
                f"{name} has shape {list(it.shape)}; expected [batch, T, channels]"
            )
    channels, heads = z.shape[2], dt.shape[2]
    of_keys = xBC.shape[2] - channels
    if of_keys < 0 or of_keys % (2 * count("groups", groups)):
        raise ValueError(
            f"xBC has {xBC.shape[2]} channels; expected the {channels} of z, "
            f"and as many for B as for C in each of {groups} groups"
        )
    if channels % max(1, heads) or channels % count("norm_groups", norm_groups):
        raise ValueError(
            f"z has {channels} channels; expected a multiple of dt's {heads} heads, "
            f"and of the norm's {norm_groups} groups"
        )
    K, V = of_keys // (2 * groups), channels // max(1, heads)
    (past, pool, low_plane), states = describe_states(
        (xBC.shape[2], *conv_weight.shape[1:], heads, K, V),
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
    values = {
        "H": groups,
        "K": K,
        "V": V,
        "gate_first": flag("gate_first", gate_first),
        "A_is_log": flag("A_is_log", A_is_log),
        "eps": number("eps", eps),
        "precision": precision,
        "final_state": flag("output_final_state", final_state),
        **step_sizes(dt_min, dt_max),
        **states,
    }
    gate = z.detach().unflatten(2, (norm_groups, channels // norm_groups))
    skip = for_each_channel(D, V)
    weights = [conv_weight, conv_bias, A, skip, dt_bias, norm_weight]
    tensors = [xBC, gate, dt, *weights, past, seq_idx, cu_seqlens, pool, slots]
    if out is not None:
        if out.shape != z.shape:
            raise ValueError(
                f"out has shape {list(out.shape)}; expected z's, {list(z.shape)}"
            )
        out = out.unflatten(2, gate.shape[2:])
    return Arguments([*tensors, *served, out], values, {"y": z.shape})


OPERATION = Operation(
    __package__, describe, around_backward=adding_channels(6), checks=CHECKS
)
