"""`ssd` with the names and defaults of mamba-ssm 2.3, whose states are `[n, heads, P, N]`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._shared.recurrences import constant, in_one_dtype, laid_out_like, turned
from ..selective_scan.op import selective_scan
from .op import ssd

__all__ = ["mamba_chunk_scan_combined", "selective_state_update"]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Returns `y`, or with the final states and then each sequence's, as they are asked for.

    A packed row's `initial_states` may also be one for each sequence, and the final ones then are too.
    """
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states is set; expected cu_seqlens too")
    own = initial_states is not None and len(initial_states) != len(x)
    sequences = None
    if cu_seqlens is not None and (own or return_varlen_states or seq_idx is None):
        seq_idx = None
        if initial_states is not None and not own:
            initial_states = F.pad(initial_states, [0] * 7 + [len(cu_seqlens) - 2])
    else:
        cu_seqlens = None
        if initial_states is not None and own and seq_idx is not None:
            sequences = len(initial_states)
    dtype, of_states = x.dtype, state_dtype or C.dtype
    (x, B, C, z), mixed = in_one_dtype(x, B, C, z)
    y, final = ssd(
        x,
        dt,
        A,
        B,
        C,
        D,
        z=z,
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        initial_state=turned(initial_states),
        output_final_state=return_final_states or return_varlen_states,
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
        sequences=sequences,
    )
    y = y.to(dtype) if mixed else y
    if final is None:
        return y
    final = final.mT.contiguous()
    last = final if own or cu_seqlens is None else final[-1:]
    if not return_varlen_states:
        return y, last
    each = final.to(of_states)
    return (y, last, each) if return_final_states else (y, each)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token, with `state` changed in place. Mamba-2 passes `dt`, `A` and `dt_bias` expanded."""
    has_heads = state.ndim > 3
    state = _with_heads(state, 4, 1)
    x, dt, B, C, z = (_with_heads(it, 3, 1) for it in (x, dt, B, C, z))
    A, D, dt_bias = (
        _with_heads(A, 3, 0),
        _with_heads(D, 2, 0),
        _with_heads(dt_bias, 2, 0),
    )
    if dt.shape != x.shape or A.shape != state.shape[1:]:
        raise ValueError(
            f"dt and A have shapes {list(dt.shape)} and {list(A.shape)}; "
            f"expected x's, {list(x.shape)}, and a state's, {list(state.shape[1:])}"
        )
    if _repeats(dt, 1) and _repeats(A, 2) and (dt_bias is None or _repeats(dt_bias, 1)):
        (values, B, C, z), mixed = in_one_dtype(x, B, C, z)
        y = ssd(  # indexing would take twice as long as these methods
            values.unsqueeze(1),
            dt.select(2, 0).unsqueeze(1),
            A.select(2, 0).select(1, 0),
            B.unsqueeze(1),
            C.unsqueeze(1),
            D,
            z=None if z is None else z.unsqueeze(1),
            dt_bias=None if dt_bias is None else dt_bias.select(1, 0),
            dt_softplus=dt_softplus,
            dt_limit=(-math.inf, math.inf),
            state=state.mT,
            slots=state_batch_indices,
        )[0].squeeze(1)
        y = y.to(x.dtype) if mixed else y
    else:
        ((values, z), _), ((B, C), _) = in_one_dtype(x, z), in_one_dtype(B, C)
        y, _ = selective_scan(
            values.flatten(1)[:, None],
            dt.flatten(1)[:, None],
            A.flatten(0, 1),
            B[:, None],
            C[:, None],
            None if D is None else D.flatten(),
            z=None if z is None else z.flatten(1)[:, None],
            dt_bias=None if dt_bias is None else dt_bias.flatten(),
            dt_softplus=dt_softplus,
            state=state.view(len(state), -1, state.shape[3]),
            slots=state_batch_indices,
        )
        y = y.view(x.shape).to(x.dtype)
    y = laid_out_like(x, y)
    return y if has_heads else y[:, 0]


def _with_heads(tensor: Any, dims: int, place: int) -> Any:
    tensor = constant(tensor)
    return (
        tensor.unsqueeze(place) if tensor is not None and tensor.ndim < dims else tensor
    )


def _repeats(tensor: Tensor, dims: int) -> bool:
    """Whether its last dimensions hold one number."""
    return not any(tensor.stride()[-dims:]) or all(
        tensor.stride(-i) == 0 or tensor.size(-i) == 1 for i in range(1, dims + 1)
    )
