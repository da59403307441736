"""The mixer as its three operations, between which ranks can exchange states."""

from typing import Any

from torch import Tensor


def unfused(
    tokens: tuple[Tensor, ...],
    weights: tuple[Any, ...],
    groups: int,
    norm: dict[str, Any],
    parallel: dict[str, Any],
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The convolution takes `parallel`, and the scan `options` too."""
    try:
        from ..causal_conv1d.op import causal_conv1d
        from ..gated_rms_norm.op import gated_rms_norm
        from ..ssd.op import ssd
    except ModuleNotFoundError as problem:
        raise ValueError(
            "process_group needs causal_conv1d, ssd and gated_rms_norm "
            "in this package; expected an entry for each"
        ) from problem
    (xBC, z, dt), (window, bias, A, D, dt_bias, norm_weight) = tokens, weights
    mixed, _ = causal_conv1d(xBC, window, bias, activation="silu", **parallel)
    x = mixed[..., : z.shape[2]].unflatten(2, (dt.shape[2], -1))
    B, C = mixed[..., z.shape[2] :].unflatten(2, (2, groups, -1)).unbind(2)
    y, final = ssd(
        x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=True, **parallel, **options
    )
    return gated_rms_norm(y.flatten(2), z, norm_weight, **norm), final
