"""Context parallelism: the state with which a rank's segment of a sequence begins.

A segment's transition is `S → M·S + B`. Each rank computes its own `M` and `B`, all-gathers
them, and applies those of the ranks before it. The gradient flows back through the same `M`s.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Computes a segment's final state from its values and an initial state.
FinalState = Callable[[Tensor, Tensor | None], Any]


def check_parallel(group: Any, **in_place: object) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"process_group is {type(group).__name__}; expected a ProcessGroup, "
            "such as torch.distributed.group.WORLD"
        )
    for name, value in in_place.items():
        if value is not None:
            raise ValueError(f"{name} and process_group are both given; expected one")


def own_start(initial: Any, group: Any) -> Any:
    """The sequence's initial state on the first rank. The others' have a gradient of 0."""
    if not isinstance(initial, Tensor) or dist.get_rank(group) == 0:
        return initial
    return initial.masked_fill(initial.new_ones((), dtype=torch.bool), 0)


def entering(
    start: Tensor | None,
    total: Tensor,
    transition: Tensor | None,
    group: Any,
    mixes: bool = False,
) -> Tensor:
    """`total` is the segment's final state from `start`, which is `own_start`.

    `transition` scales a state, or if it `mixes`, is a matrix that multiplies it.
    """
    before = _CombineSegments.apply(total, transition, mixes, group)
    return before if start is None else before + start


def entering_heads(
    final_state: FinalState, v: Tensor, initial: Any, group: Any, mixes: bool = False
) -> Tensor:
    """`entering` for states of `[sequences, heads, K, V]`.

    `M` is the final state for values of zero, starting from ones or from the identity.
    """
    start = own_start(initial, group)
    total = final_state(v, start)
    *heads, K, _ = total.shape
    ones = total.new_ones(K)
    probe = (ones.diag() if mixes else ones[:, None]).repeat(*heads, 1, 1)
    transition = final_state(v.new_zeros(*v.shape[:3], probe.shape[3]), probe)
    return entering(start, total, transition, group, mixes)


def _gathered(tensor: Tensor, group: Any) -> list[Tensor]:
    tensor = tensor.resolve_conj().contiguous()
    everyones = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyones, tensor, group)
    return everyones


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A matrix product in fp64, so that neither autocast nor TF32 rounds it."""
    return (a.double() @ b.double()).to(b.dtype)


def _through(sums: Sequence[Tensor], maps: Sequence[Any], mixes: bool) -> Tensor:
    """The state after applying these segments' transitions in order, starting from zero."""
    state = sums[0]
    for total, it in zip(sums[1:], maps[1:], strict=True):
        if it is not None:
            state = _product(it, state) if mixes else it * state
        state = state + total
    return state


class _CombineSegments(torch.autograd.Function):
    """Every rank's result depends on it, so that every rank joins the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, transition: Tensor | None, mixes: bool, group: Any
    ) -> Tensor:
        rank, sums = dist.get_rank(group), _gathered(total, group)
        maps: Sequence[Any] = [None] * len(sums)
        if transition is not None:
            maps = _gathered(transition, group)
        before = _through(sums[:rank], maps[:rank], mixes) if rank else sums[0].zero_()
        ctx.mixes, ctx.group = mixes, group
        ctx.save_for_backward(before, *maps[rank:])
        return before

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        before, own, *later = ctx.saved_tensors
        gradients = _gathered(upstream, ctx.group)[::-1]
        if not later:
            after = gradients[0].zero_()
        else:
            turned = [
                it if it is None else it.mT if ctx.mixes else it.conj()
                for it in reversed(later)
            ]
            after = _through(gradients[: len(later)], turned, ctx.mixes)
        if not ctx.needs_input_grad[1]:
            return after, None, None, None
        if ctx.mixes:
            return after, _product(after, before.mT), None, None
        return after, (after * before.conj()).sum_to_size(own.shape), None, None
