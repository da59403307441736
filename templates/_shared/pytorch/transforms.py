"""Operations under `torch.func.grad` and `vjp`.

Their tensors are wrappers without an address. Only a Function with `setup_context` is given
the plain ones, and that kind costs more host time than `Differentiated`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..assumptions import Facts
from ..dispatch.steering import Steering, steered
from ..signature import Tensors
from .gradients import (
    Backward,
    Differentiated,
    no_second_derivative,
    recalled,
    remember,
)


@dataclass
class _Call:
    backward: Backward
    options: tuple[Any, ...]
    steering: Steering | None
    facts: Facts = field(default_factory=dict)  # which the forward pass finds


def transformed(
    backward: Backward, tensors: Tensors, options: Any, steering: Steering | None
) -> Any:
    call = _Call(backward, options, steering)
    return _Forward.apply(call, *backward.forward.readable(tensors))


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Any) -> Any:
        results, call.facts = call.backward.forward(tensors, (call.options, True))
        return tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        it, *tensors = inputs
        remember(ctx, (it.backward, it.options, it.steering), tensors, output, it.facts)

    jvp = staticmethod(Differentiated.jvp)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        backward, steering, (tensors, options, saved, upstream, needs) = recalled(
            ctx, upstream
        )
        call = _Call(backward, options, steering)
        return None, *_Gradients.apply(call, needs, *tensors, *saved, *upstream)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, needs: Any, *given: Any) -> Any:
        inputs, outputs = len(call.backward.inputs), len(call.backward.outputs)
        tensors, saved, upstream = (
            given[:inputs],
            given[inputs:-outputs],
            given[-outputs:],
        )
        with steered(call.steering):
            return tuple(call.backward(tensors, call.options, saved, upstream, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operation = inputs[0].backward.name

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise no_second_derivative(ctx.operation)
