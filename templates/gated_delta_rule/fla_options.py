"""The options of FLA's delta rules, in the terms of `gated_delta_rule`."""

from math import gcd
from typing import Any

from torch import Tensor

from .._shared.recurrences import in_one_dtype, turned
from .op import gated_delta_rule

Result = tuple[Tensor, Tensor | None]
Gate = tuple[Tensor | None, Tensor | None, float | None]  # A_log, dt_bias, lower_bound
NO_GATE: Gate = None, None, None
# The most value channels that share a key head, when each is a head. All are in one tile.
SHARING = 32


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    like: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2norm: bool,
    cu_seqlens: Tensor | None,
    gate: Gate = NO_GATE,
    beta_activation: str | None = None,
    v_first: bool = False,
) -> Result:
    """Where the dtypes are mixed, `o` has that of `like`."""
    (q, k, v), mixed = in_one_dtype(q, k, v)
    A_log, dt_bias, lower_bound = gate
    each = getattr(beta, "ndim", 0) == 4
    o, final = (_each_channel if each else gated_delta_rule)(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=turned(initial_state, v_first),
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        l2norm=l2norm,
        A_log=A_log,
        dt_bias=dt_bias,
        beta_activation=beta_activation,
        lower_bound=lower_bound,
    )
    return o.to(like.dtype) if mixed else o, turned(final, v_first)


def sigmoid_of_beta(in_kernel: bool, allow_neg_eigval: bool) -> str | None:
    if in_kernel:
        return "twice_sigmoid" if allow_neg_eigval else "sigmoid"
    if allow_neg_eigval:
        raise ValueError(
            "allow_neg_eigval is set; expected use_beta_sigmoid_in_kernel too"
        )
    return None


def refuse_beta_by_channel(beta: Tensor) -> None:
    """As FLA's chunked forms do. Here it would take memory for each channel of each token."""
    if getattr(beta, "ndim", 0) == 4:
        raise ValueError(f"beta has shape {list(beta.shape)}; expected [B, T, HV]")


def _each_channel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    initial_state: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    **options: Any,
) -> Result:
    """With a `beta` for each value channel. A state's columns never mix, so each is a head."""
    if beta.shape != v.shape:
        raise ValueError(
            f"beta has shape {list(beta.shape)}; expected [B, T, HV], or v's, {list(v.shape)}"
        )
    (H, _), (HV, V) = q.shape[2:], v.shape[2:]
    if not H or HV % H:
        raise ValueError(
            f"there are {HV} value heads; expected a multiple of the {H} key heads"
        )
    if initial_state is not None:
        if initial_state.ndim != 4 or initial_state.shape[1::2] != (HV, V):
            raise ValueError(
                f"initial_state has shape {list(initial_state.shape)}; "
                f"expected {HV} heads of {V} values"
            )
        initial_state = initial_state.mT.flatten(1, 2)[..., None]
    copies = HV // H * V // gcd(V, SHARING)
    o, final = gated_delta_rule(
        _repeated(q, copies, 2),
        _repeated(k, copies, 2),
        v.flatten(2)[..., None],
        _repeated(g, V, 2),
        beta.flatten(2),
        initial_state=initial_state,
        A_log=_repeated(A_log, V, 0),
        dt_bias=_repeated(dt_bias, V, 0),
        **options,
    )
    if final is not None:
        final = final[..., 0].unflatten(1, (HV, V)).mT.contiguous()
    return o.view(v.shape), final


def _repeated(tensor: Any, times: int, dim: int) -> Any:
    return None if tensor is None else tensor.repeat_interleave(times, dim)
