"""The entry point of `linear_attention`."""

from typing import Any

import torch
from torch import Tensor

from .._shared.checks import flag, number
from .._shared.operation import Operation, autocast
from .._shared.pytorch.context_parallel import check_parallel, entering, own_start
from .._shared.signature import Arguments, Tensors


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    output_final_state: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    mask: str = "causal",
    chunk_size: int | None = None,
    output_chunk_states: bool = False,
    precision: str = "split",
    state: Tensor | tuple[Tensor, Tensor] | None = None,
    slots: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Any, ...]:
    """`o[t] = scale * q[t] @ (S0 + sum of k[s].T @ v[s])` on `[B, T, H, size]` tensors.

    Returns `(o, state)`, and the state before each chunk as well if asked. With
    `normalize` a state is the pair `(state, z)`.

    `state` is read like `initial_state`, and then overwritten. With `slots` it is a pool,
    of which sequence `i` uses row `slots[i]`; a slot outside it is padding.

    With `process_group`, its ranks hold a sequence's segments in order.
    """
    s0, z0 = _split(initial_state, normalize)
    if process_group is not None:
        check_parallel(process_group, state=state, slots=slots)
        if mask != "causal":
            raise ValueError(f"mask is {mask!r}; expected 'causal' with process_group")
        s0, z0 = own_start(s0, process_group), own_start(z0, process_group)
        _, s, z, *_ = OPERATION(
            (*autocast(q, k, v), s0, z0, cu_seqlens, None, None, None),
            (scale, True, normalize, mask, None, False, precision),
        )
        assert s is not None
        s0 = entering(s0, s, None, process_group)
        z0 = None if z is None else entering(z0, z, None, process_group)
    pool, pool_z = (None, None) if state is None else _pools(state, normalize)
    o, s, z, states, _ = OPERATION(
        (*autocast(q, k, v), s0, z0, cu_seqlens, pool, pool_z, slots),
        (
            scale,
            output_final_state,
            normalize,
            mask,
            chunk_size,
            output_chunk_states,
            precision,
        ),
    )
    final = s if z is None else (s, z)
    return (o, final) if states is None else (o, final, states)


def _pools(state: Any, normalize: bool) -> tuple[Tensor, Tensor | None]:
    if not normalize:
        return state, None
    pair = isinstance(state, tuple | list) and len(state) == 2
    if not pair or state[0] is None or state[1] is None:
        raise TypeError(
            f"state is {type(state).__name__}; "
            "expected a pair of tensors, (state, z), with normalize"
        )
    return state[0], state[1]


def _split(state: Any, normalize: bool) -> tuple[Tensor | None, Tensor | None]:
    if state is None:
        return None, None
    pair = isinstance(state, tuple | list) and len(state) == 2
    s0, z0 = state if pair and normalize else (state, None)
    if not isinstance(s0, Tensor) or not (z0 is None or isinstance(z0, Tensor)):
        expected = "a pair of tensors, (state, z)" if normalize else "a tensor"
        raise TypeError(f"initial_state is {type(state).__name__}; expected {expected}")
    if normalize and z0 is None and s0.ndim == 4:
        z0 = s0.new_zeros(s0.shape[0], 1, *s0.shape[1:3])
    return s0, z0


def convert(*tensors: Tensor | None) -> Tensors:
    """Initial states are fp32."""
    halves = (torch.float16, torch.bfloat16)
    states = [
        it.float() if it is not None and it.dtype in halves else it
        for it in tensors[3:5]
    ]
    return [*tensors[:3], *states, *tensors[5:]]


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s0: Tensor | None,
    z0: Tensor | None,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    pool_z: Tensor | None,
    slots: Tensor | None,
    scale: float | None,
    final_state: bool,
    normalize: bool,
    mask: str,
    chunk_size: int | None,
    chunk_states: bool,
    precision: str,
) -> Arguments:
    values: dict[str, Any] = {
        "final_state": flag("output_final_state", final_state),
        "normalize": flag("normalize", normalize),
        "chunk_states": flag("output_chunk_states", chunk_states),
        "mask": mask,
        "chunk_size": chunk_size,
        "precision": precision,
    }
    shapes = {}
    if q.ndim == 4:
        values["scale"] = (
            max(q.shape[3], 1) ** -0.5 if scale is None else number("scale", scale)
        )
        sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
        shapes["z"] = [sequences, 1, *q.shape[2:]]
        if z0 is not None and list(z0.shape) != shapes["z"] and _fits(s0, shapes["z"]):
            raise ValueError(
                f"initial_state's z has shape {list(z0.shape)}; "
                f"expected [sequences, 1, H, K] = {shapes['z']}"
            )
    z0 = z0.detach().squeeze(1) if z0 is not None and z0.ndim == 4 else z0
    if pool is not None and pool.ndim and slots is not None:
        values["pool_size"] = pool.shape[0]
    if pool_z is not None:
        if pool_z.ndim != 4 or pool_z.shape[1] != 1:
            raise ValueError(
                f"state's z has shape {list(pool_z.shape)}; expected [pool_rows, 1, H, K]"
            )
        pool_z = pool_z.detach().squeeze(1)
    return Arguments([q, k, v, s0, z0, cu_seqlens, pool, pool_z, slots], values, shapes)


def _fits(s0: Tensor | None, z_shape: list[int]) -> bool:
    """If the state itself is wrong, that is the error to report."""
    return s0 is not None and list(s0.shape[:3]) == [z_shape[0], *z_shape[2:]]


def around_backward(run: Any, tensors: Tensors, options: Any, upstream: Any) -> Any:
    """The kernels divide by `scale`. At 0, the output just passes no gradient."""
    if options[0] == 0:
        options, upstream = (1.0, *options[1:]), [upstream[0] * 0, *upstream[1:]]
    return run(tensors, options, upstream)


OPERATION = Operation(__package__, describe, convert, around_backward)
