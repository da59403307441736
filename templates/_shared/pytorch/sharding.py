"""An operation on DTensors: each rank makes the call on its own part."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..dispatch.dispatcher import Dispatcher
from ..launch.launcher import Results
from ..signature import Tensors
from .cuts import Cut, Outline, Trial

Placements = tuple[Placement, ...]


@torch.compiler.disable
def on_shards(
    call: Callable[[Tensors, Any], Results],
    dispatcher: Dispatcher,
    tensors: Tensors,
    options: Any,
) -> Results:
    """A plain tensor among them counts as replicated."""
    signature = dispatcher.signature
    labels = [it.label for it in signature.inputs]
    first, mesh = next(
        (label, it.device_mesh)
        for label, it in zip(labels, tensors, strict=True)
        if isinstance(it, DTensor)
    )
    everywhere = (Replicate(),) * mesh.ndim
    for label, it in zip(labels, tensors, strict=True):
        if it is not None and not isinstance(it, torch.Tensor):
            raise TypeError(f"{label} is {type(it).__name__}; expected a tensor")
        if isinstance(it, DTensor) and it.device_mesh != mesh:
            raise ValueError(
                f"{label} is on {it.device_mesh}; expected {first}'s, {mesh}"
            )
    cuts, shapes = _plan(
        dispatcher,
        tuple(None if it is None else (tuple(it.shape), it.dtype) for it in tensors),
        tuple(getattr(it, "placements", everywhere) for it in tensors),
        tuple(mesh.shape),
        options,
    )
    parts = [
        None if it is None else _part(it, mesh, cuts, index)
        for index, it in enumerate(tensors)
    ]
    results = call(parts, options)
    for index in signature.places(signature.states):
        if isinstance(state := tensors[index], DTensor):
            torch.autograd.graph.increment_version(state)
    return [
        _joined(it, mesh, _placed([cut and cut.outputs[index] for cut in cuts]), shape)
        for index, (it, shape) in enumerate(zip(results, shapes, strict=True))
    ]


def _placed(dims: Sequence[Any]) -> Placements:
    return tuple(Replicate() if it is None else Shard(it) for it in dims)


def _part(
    tensor: torch.Tensor, mesh: Any, cuts: Sequence[Cut | None], index: int
) -> torch.Tensor:
    wanted = _placed([it and it.inputs[index] for it in cuts])
    # Every part of a cut adds to the gradient of what it has whole.
    gradient = [
        Partial() if cut and place.is_replicate() else place
        for cut, place in zip(cuts, wanted, strict=True)
    ]
    if not isinstance(tensor, DTensor):
        if not tensor.requires_grad and all(it.is_replicate() for it in wanted):
            return tensor
        tensor = DTensor.from_local(tensor, mesh, _placed([None] * mesh.ndim))
    if tensor.placements != wanted:
        tensor = tensor.redistribute(mesh, wanted)
    return tensor.to_local(grad_placements=gradient)


def _joined(
    part: torch.Tensor | None, mesh: Any, places: Placements, shape: Any
) -> torch.Tensor | None:
    if part is None or shape is None:  # or kept only for the gradients
        return None
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(
        part, mesh, places, shape=whole.shape, stride=whole.stride()
    )


@functools.lru_cache(1024)
def _plan(
    dispatcher: Dispatcher,
    outlines: tuple[Outline, ...],
    placements: tuple[Placements, ...],
    mesh: tuple[int, ...],
    options: Any,
) -> tuple[list[Cut | None], list[Any]]:
    """A cut or none for each dimension of the mesh, and the results' whole shapes.

    It follows the first input that is sharded along a cut. A state cannot be moved, so
    where there is one it decides.
    """
    signature, trial = dispatcher.signature, Trial(dispatcher, outlines, options)
    states = [it for it in signature.places(signature.states) if outlines[it]]
    cuts: list[Cut | None] = []

    def parts(cut: Cut) -> int:
        return math.prod(n for n, it in zip(mesh, cuts, strict=False) if it == cut)

    for axis, ranks in enumerate(mesh):
        offered = (
            trial.cut_through(index, place.dim)
            for index in states or range(len(outlines))
            if type(place := placements[index][axis]) is Shard
        )
        fit = (it for it in offered if it and it.divides_into(ranks * parts(it)))
        cuts.append(next(fit, None))
    for index in states:
        wanted = _placed([it and it.inputs[index] for it in cuts])
        if placements[index] != wanted:
            raise ValueError(
                f"{signature.inputs[index].label} is placed as {placements[index]}; "
                f"expected {wanted}, as it is changed in place"
            )
    return cuts, [it and it.shape for it in trial.results]
