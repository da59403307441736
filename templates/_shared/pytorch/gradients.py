"""Gradients, from the generated package beside an operation's own."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..assumptions import Facts
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.steering import STEERING, steered
from ..launch.launcher import Results
from ..private_torch import wraps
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
        self.dispatcher = None
        self.given: dict[str, Operand] = {}
        self.strided: Sequence[str] = ()
        package = f"{forward.package}_backward"
        found = importlib.util.find_spec(package)
        if found and found.origin:  # a folder that only holds a stale cache has none
            self.dispatcher = Dispatcher(package, self._describe, lambda it: it)
            self.given = {it.name: it for it in self.dispatcher.signature.given}
            self.strided = self.dispatcher.signature.strided

    def saved(self, results: Tensors, facts: Facts) -> Tensors:
        """The results that the gradients need, with None for the rest."""
        operands = [self.given.get(name) for name in self.outputs]
        return [
            result if it and (not it.when or facts.get(it.when, True)) else None
            for it, result in zip(operands, results, strict=True)
        ]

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
            named = dict(zip(self.outputs, saved, strict=True))
            named |= {
                f"d_{n}": it for n, it in zip(self.outputs, upstream, strict=True)
            }
            given = [_plain(named[name], name in self.strided) for name in self.given]
            results, _ = dispatcher([*tensors, *given], (options, tuple(needs), shapes))
            names = [it.name for it in dispatcher.signature.outputs]
            found = dict(zip(names, results, strict=True))
            return [found.get(f"d_{name}") for name in self.inputs]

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


def _plain(tensor: torch.Tensor | None, strided: bool) -> torch.Tensor | None:
    """Aligned, with whole rows or contiguous, so that one variant serves any gradient."""
    if tensor is None:
        return None
    if type(tensor) is not torch.Tensor and wraps(tensor):
        tensor = tensor.clone()  # the result of a collective then waits, and is plain
        if wraps(tensor):
            raise TypeError(
                f"a gradient is a {type(tensor).__name__}; expected a plain tensor"
            )
    tensor = tensor.resolve_conj().resolve_neg()
    if not strided or tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Dispatcher, backward: Backward, options: Any, *tensors: Any
    ) -> Any:
        results, facts = forward(tensors, (options, True))
        ctx.save_for_backward(*tensors, *backward.saved(results, facts))
        ctx.set_materialize_grads(False)
        ctx.backward_, ctx.options, ctx.steering = backward, options, STEERING.get()
        ctx.first = results[0] is not None and (results[0].shape, results[0].dtype)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.backward_.name} has no forward-mode derivative; use backward()"
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        backward, stored = ctx.backward_, ctx.saved_tensors
        tensors, saved = stored[: len(backward.inputs)], stored[len(backward.inputs) :]
        with torch.no_grad(), steered(ctx.steering):
            if upstream[0] is None:
                upstream = (
                    tensors[0].new_zeros(ctx.first[0], dtype=ctx.first[1]),
                    *upstream[1:],
                )
            gradients = backward(
                tensors, ctx.options, saved, upstream, ctx.needs_input_grad[3:]
            )
        return (
            None,
            None,
            None,
            *only_once(backward.name, gradients, [*tensors, *upstream]),
        )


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
        raise RuntimeError(
            f"{ctx.operation} has no second derivative: "
            "its gradient cannot be differentiated again (double backward)"
        )
