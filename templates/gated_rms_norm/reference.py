"""`gated_rms_norm` in PyTorch."""

from typing import Any

from torch import Tensor


def reference(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    opening = z.sigmoid() if activation == "sigmoid" else z * z.sigmoid()
    y = x * opening if gate_first else x
    groups = (
        y[..., None, :] if group_size is None else y.unflatten(-1, (-1, group_size))
    )
    y = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y if gate_first else y * opening


def arguments(case: Any) -> dict[str, Any]:
    same = "weight bias eps activation gate_first".split()
    return {name: getattr(case, name) for name in same} | {
        "x": case.x.flatten(2),
        "z": case.z.flatten(2),
        "group_size": None if case.groups == 1 else case.width,
    }
