"""Calls that change a tensor in place."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.overlap import Layout, refuse_overlap
from ..launch.launcher import Results
from ..private_torch import increment_versions
from ..signature import Tensors
from .library import CustomOps, emptied


class InPlace:
    """Calls that update a state. A custom op with gradients cannot mutate, so they get their own."""

    def __init__(self, forward: Dispatcher, ops: CustomOps) -> None:
        self.forward, self.ops = forward, ops
        signature = forward.signature
        self.labels = [it.label for it in signature.inputs]
        self.states = signature.places(signature.states)
        types = list(ops.types)
        for index in self.states:
            types[index] = types[index].replace("Tensor", f"Tensor(a{index}!)")
        schema = ", ".join(map(" ".join, zip(types, ops.names, strict=True)))
        # A mutating op cannot be compiled if it returns a list.
        results = ", ".join("Tensor" for _ in signature.outputs)
        self.op = torch.library.custom_op(
            f"{ops.name}_in_place",
            lambda *args: _returned(ops.results(*self._split(args))),
            mutates_args=[ops.names[it] for it in self.states],
            schema=f"({schema}) -> ({results})",
        )
        self.op.register_fake(self._shapes)

    def eager(self, tensors: Tensors, options: tuple[Any, ...]) -> Results:
        results, _ = self.forward(tensors, (options, False))
        for index in self.states:
            if (state := tensors[index]) is not None:
                increment_versions((state,))
        return results

    def compiled(self, tensors: Tensors, options: tuple[Any, ...]) -> Results:
        results = self.op(*tensors, *options)
        return emptied([results] if torch.is_tensor(results) else results or [])

    def refuse_gradients(self, tensors: Tensors) -> None:
        for index in self.states:
            if tensors[index] is not None:
                raise ValueError(
                    f"{self.labels[index]} is changed in place, so this call has no "
                    "gradients, but one is wanted; call it under torch.no_grad()"
                )

    def refuse_copies(self, given: Tensors, converted: Tensors) -> None:
        for index in self.states:
            if converted[index] is not given[index]:
                raise TypeError(
                    f"{self.labels[index]} is changed in place, "
                    f"but the `convert` of {self.forward.name} replaced it"
                )

    def _shapes(self, *args: Any) -> Any:
        tensors, request = self._split(args)
        shapes = self.ops.shapes(tensors, request)
        self._refuse_overlaps(tensors)
        return _returned(shapes)

    def _refuse_overlaps(self, tensors: Tensors) -> None:
        """While tracing, as the compiler may hand the op itself a copy of a state."""
        given = {at: it for at, it in enumerate(tensors) if it is not None}
        for state, other in permutations(given, 2):
            a, b = given[state], given[other]
            if state in self.states and a.untyped_storage() is b.untyped_storage():
                first, second = _traced(a), _traced(b)
                if first and second:
                    layouts, distance = (first[0], second[0]), second[1] - first[1]
                    signature = self.forward.signature
                    refuse_overlap(signature, state, other, *layouts, distance)

    def _split(self, args: Sequence[Any]) -> tuple[Tensors, Any]:
        count = len(self.labels)
        return args[:count], (tuple(args[count:]), False)


def _traced(tensor: torch.Tensor) -> tuple[Layout, int] | None:
    """Its layout and first byte in the call that is traced, unless they depend on data.

    Hints leave the graph free of guards on them.
    """
    numbers: list[Any] = [tensor.storage_offset(), *tensor.shape, *tensor.stride()]
    offset, *hints = (
        it.node.hint if isinstance(it, torch.SymInt) else it for it in numbers
    )
    if offset is None or None in hints:
        return None
    shape, strides = tuple(hints[: tensor.ndim]), tuple(hints[tensor.ndim :])
    return Layout(shape, strides, tensor.itemsize), offset * tensor.itemsize


def _returned(results: list[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None
