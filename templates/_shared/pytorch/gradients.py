"""Gradients, from the generated package beside an operation's own."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..assumptions import Facts
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.steering import STEERING, Steering, steered
from ..launch.launcher import Results
from ..private_torch import plain_apply, wraps
from ..signature import Arguments, Operand, Tensors


class Backward:
    """Its kernels take the inputs, some results, and a `d_` gradient of each result.

    `around(run, tensors, options, upstream)` lets an operation adjust those before
    `run(tensors, options, upstream, shapes)`, and the gradients after it.
    """

    def __init__(
        self,
        forward: Dispatcher,
        describe: Callable[..., Arguments],
        around: Callable[..., Results] | None,
    ) -> None:
        self.name, self.describe, self.around = forward.name, describe, around
        self.inputs = [it.name for it in forward.signature.inputs]
        self.outputs = [it.name for it in forward.signature.outputs]
        self.forward, self.dispatcher = forward, None
        self.given: dict[str, Operand] = {}
        self.strided: Sequence[str] = ()
        made: list[str] = []
        package = f"{forward.package}_backward"
        found = importlib.util.find_spec(package)
        if found and found.origin:  # a folder that only holds a stale cache has none
            self.dispatcher = Dispatcher(package, self._describe, lambda it: it)
            self.given = {it.name: it for it in self.dispatcher.signature.given}
            self.strided = self.dispatcher.signature.strided
            made = [it.name for it in self.dispatcher.signature.outputs]
        # Positions are computed once: lookups by name would dominate a pass's host time.
        offered = [*self.outputs, *(f"d_{it}" for it in self.outputs)]
        self._sources = [(offered.index(it), it in self.strided) for it in self.given]
        self._saved = [
            (place, self.given[name].when)
            for place, name in enumerate(self.outputs)
            if name in self.given
        ]
        self._gradients = [
            made.index(f"d_{it}") if f"d_{it}" in made else None for it in self.inputs
        ]

    def saved(self, results: Tensors, facts: Facts) -> Tensors:
        """The results that the gradients need, with None for the rest."""
        saved: Results = [None] * len(results)
        for place, when in self._saved:
            if not when or facts.get(when, True):
                saved[place] = results[place]
        return saved

    def __call__(
        self,
        tensors: Tensors,
        options: tuple[Any, ...],
        saved: Tensors,
        upstream: Tensors,
        needs: Sequence[bool],
    ) -> Results:
        """A gradient for each input that `needs` one."""
        dispatcher = self.dispatcher
        if dispatcher is None:
            raise NotImplementedError(
                f"{self.name} has no gradients: its family declares none"
            )

        def run(
            tensors: Tensors, options: Any, upstream: Tensors, shapes: Any = ()
        ) -> Results:
            offered, given = (*saved, *upstream), list(tensors)
            for place, strided in self._sources:
                it = offered[place]
                given.append(it if it is None else _plain(it, strided))
            results, _ = dispatcher(given, (options, tuple(needs), shapes))
            return [None if it is None else results[it] for it in self._gradients]

        if self.around:
            return self.around(run, tensors, options, upstream)
        return run(tensors, options, upstream)

    def _describe(self, tensors: Tensors, request: Any) -> Arguments:
        options, needs, shapes = request
        inputs, given = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        arguments = self.describe(*inputs, *options)
        arguments.values |= {
            f"needs_{n}": it for n, it in zip(self.inputs, needs, strict=True)
        }
        arguments.values |= {
            f"has_{n}": it is not None for n, it in zip(self.given, given, strict=True)
        }
        pairs = zip(self.given, given, strict=True)
        arguments.strided = [it for name, it in pairs if name in self.strided]
        public = zip(self.inputs, inputs, strict=True)
        arguments.shapes = {f"d_{n}": it.shape for n, it in public if it is not None}
        arguments.shapes |= dict(shapes)
        return arguments


def _plain(tensor: torch.Tensor, strided: bool) -> torch.Tensor:
    """Aligned, with whole rows or contiguous, so that one variant serves any gradient."""
    if type(tensor) is not torch.Tensor and wraps(tensor):
        tensor = tensor.clone()  # the result of a collective then waits, and is plain
        if wraps(tensor):
            raise TypeError(
                f"a gradient is a {type(tensor).__name__}; expected a plain tensor"
            )
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous() and (not strided or tensor.stride(-1) != 1):
        tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def remember(ctx: Any, call: Any, tensors: Tensors, results: Any, facts: Facts) -> None:
    """`call` is a `Backward`, the options and the steering."""
    ctx.save_for_backward(*tensors, *call[0].saved(results, facts))
    ctx.set_materialize_grads(False)
    ctx.call = *call, results[0] is not None and (results[0].shape, results[0].dtype)


def recalled(ctx: Any, upstream: Tensors) -> tuple[Backward, Steering | None, Any]:
    """What `remember` kept, with the arguments of that `Backward`."""
    (backward, options, steering, first), stored = ctx.call, ctx.saved_tensors
    tensors, saved = stored[: len(backward.inputs)], stored[len(backward.inputs) :]
    if upstream[0] is None:
        upstream = tensors[0].new_zeros(first[0], dtype=first[1]), *upstream[1:]
    needs = ctx.needs_input_grad[1:]
    return backward, steering, (tensors, options, saved, upstream, needs)


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> Any:
        backward, options, steering, found = call
        results, facts = backward.forward(tensors, (options, True), found)
        remember(ctx, (backward, options, steering), tensors, results, facts)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.call[0].name} has no forward-mode derivative; use backward()"
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        backward, steering, call = recalled(ctx, upstream)
        if steering is STEERING.get() and not torch.is_grad_enabled():
            return None, *backward(*call)
        with torch.no_grad(), steered(steering):
            gradients = backward(*call)
        return None, *only_once(backward.name, gradients, [*call[0], *call[3]])


_apply = plain_apply(Differentiated)


def differentiated(
    backward: Backward, tensors: Tensors, options: Any, steering: Steering | None
) -> Any:
    """The results of a call, recorded by autograd, as are any copies that it needs."""
    forward = backward.forward
    if steering is None:
        if found := forward.find(tensors, (options, True)):
            return _apply((backward, options, None, found), *tensors)
    call = backward, options, steering, None
    return Differentiated.apply(call, *forward.readable(tensors))


def only_once(name: str, gradients: Results, sources: Tensors) -> Results:
    """Under `create_graph`, gradients that raise if differentiated, and are not silently
    taken for constants."""
    if not torch.is_grad_enabled():
        return gradients
    return [it if it is None else _Final.apply(name, it, *sources) for it in gradients]


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, gradient: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.operation = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise no_second_derivative(ctx.operation)


def no_second_derivative(operation: str) -> RuntimeError:
    return RuntimeError(
        f"{operation} has no second derivative: "
        "its gradient cannot be differentiated again (double backward)"
    )
