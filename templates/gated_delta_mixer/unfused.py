"""The mixer as its three operations, between which ranks can exchange states."""

from typing import Any

from torch import Tensor


def unfused(
    tokens: tuple[Tensor, ...],
    weights: tuple[Tensor, ...],
    sizes: tuple[int, int],
    norm: dict[str, Any],
    parallel: dict[str, Any],
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`sizes` are H and K. The convolution takes `parallel`, and the rule `options` too."""
    try:
        from ..causal_conv1d.op import causal_conv1d
        from ..gated_delta_rule.op import gated_delta_rule
        from ..gated_rms_norm.op import gated_rms_norm
    except ModuleNotFoundError as problem:
        raise ValueError(
            "process_group needs causal_conv1d, gated_delta_rule and gated_rms_norm "
            "in this package; expected an entry for each"
        ) from problem
    (qkv, z, a, b), (window, A_log, dt_bias, norm_weight), (H, K) = (
        tokens,
        weights,
        sizes,
    )
    mixed, _ = causal_conv1d(qkv, window, activation="silu", **parallel)
    q, k = mixed[..., : 2 * H * K].unflatten(2, (2, H, K)).unbind(2)
    v = mixed[..., 2 * H * K :].unflatten(2, z.shape[2:])
    o, final = gated_delta_rule(
        q, k, v, a, b, l2norm=True, A_log=A_log, dt_bias=dt_bias, **parallel, **options
    )
    return gated_rms_norm(o, z, norm_weight, **norm), final
