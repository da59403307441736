"""`ssd_mixer` as a chain of the three references that it fuses."""

from typing import Any

import torch
from torch import Tensor

from kernfit.templates._declarations import serving_reference as serving
from kernfit.templates.causal_conv1d.reference import reference as convolution
from kernfit.templates.gated_rms_norm.reference import reference as norm
from kernfit.templates.ssd import reference as ssd

decoded = serving.decoded


def reference(
    xBC: Tensor, z: Tensor, dt: Tensor, *weights: Tensor | None, **keywords: Any
) -> Any:
    return serving.served(_chain, (xBC, z, dt), weights, **keywords)


def _chain(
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
    conv_state: Tensor | None = None,
    A_is_log: bool = False,
    **others: Any,
) -> Any:
    """Padding needs no care: either part makes it zero, and the others keep that."""
    names = "slots", "cu_seqlens", "seq_idx"
    rows: dict[str, Any] = {name: others.get(name) for name in names}
    mixed, _ = convolution(
        xBC, conv_weight, conv_bias, activation="silu", state=conv_state, **rows
    )
    channels, heads = z.shape[2], dt.shape[2]
    N = (xBC.shape[2] - channels) // (2 * groups)
    x = mixed[..., :channels].unflatten(2, (heads, channels // max(1, heads)))
    B, C = mixed[..., channels:].unflatten(2, (2, groups, N)).unbind(2)
    A = -A.exp() if A_is_log else A
    y, final = ssd.reference(
        x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=True, **others
    )
    size = channels // (norm_groups or groups) or None
    y = norm(
        y.flatten(2), z, norm_weight, eps=eps, gate_first=gate_first, group_size=size
    )
    return y if final is None else (y, final)


def fill(case: Any) -> dict[str, Tensor]:
    """The norm undoes what a long memory adds to all channels alike, and magnifies a token
    whose terms cancel. No bf16 chain has accurate gradients there."""
    A_log = torch.linspace(-1, 0, case.HV)
    return (
        ssd.fill(case)
        | serving.fill(case)
        | {
            "A": A_log if case.A_is_log else -A_log.exp(),
            "skip": 1 + torch.rand(case.HV, case.V),
            "conv_weight": torch.randn(case.D, case.W) / 2,
        }
    )


def arguments(case: Any) -> dict[str, Any]:
    same = "conv_weight conv_bias norm_weight norm_groups gate_first eps precision"
    return {name: getattr(case, name) for name in same.split()} | {
        "xBC": case.qkv,
        "z": case.z.flatten(2),
        "groups": case.H,
        "A_is_log": case.A_is_log,
        "out": None if case.out is None else case.out.flatten(2),
        **serving.arguments(case),
        **ssd.scan(case),
    }
