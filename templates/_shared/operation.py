"""An operation as PyTorch sees it: eager, differentiated or compiled."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .checks import PLAIN, ValueCheck, is_sharded, resolved
from .dispatch.dispatcher import Dispatcher
from .dispatch.repeats import note_miss
from .dispatch.steering import STEERING
from .launch.launcher import Results
from .private_torch import any_autocast, dual_level, jit_tracing, transforming, wraps
from .pytorch.gradients import Backward, differentiated
from .pytorch.library import CustomOps
from .pytorch.states import InPlace
from .pytorch.transforms import transformed
from .signature import Arguments, Tensors

_TENSORS = PLAIN - {type(None)}


class Operation:
    """What a family's `op.py` calls.

    `describe(*tensors, *options)` puts a call in the kernels' terms; its annotations
    give the custom op's schema. `convert(*tensors)` may replace tensors with copies
    that kernels can read, but not a state. `around_backward` is described in
    `gradients.Backward`, and `independent` and `checks` in `Dispatcher`.
    """

    def __init__(
        self,
        package: str | None,
        describe: Callable[..., Arguments],
        convert: Callable[..., Tensors] | None = None,
        around_backward: Callable[..., Results] | None = None,
        *,
        independent: str | None = None,
        checks: Mapping[str, ValueCheck] | None = None,
    ) -> None:
        assert package is not None
        self.describe, self.convert = describe, convert
        self.forward = Dispatcher(
            package, self._describe, self.readable, independent, checks
        )
        self.backward = Backward(self.forward, describe, around_backward)
        self.custom_ops = CustomOps(self.forward, self.backward, describe)
        self._stateful = self.forward.signature.stateful()
        if self._stateful:
            self.in_place = InPlace(self.forward, self.custom_ops)

    def __call__(self, tensors: Tensors, options: tuple[Any, ...]) -> Results:
        """The declared outputs in order, with None for those that the call lacks."""
        if torch.compiler.is_compiling():
            return self._dispatched(tensors, options)
        if jit_tracing():
            raise RuntimeError(
                f"torch.jit.trace cannot record {self.forward.name}; use torch.export"
            )
        if transforming():
            if self._stateful:
                self.in_place.refuse_gradients(tensors)
            return list(transformed(self.backward, tensors, options, STEERING.get()))
        first: Any = tensors[0]
        steering, key, dual = STEERING.get(), None, dual_level() >= 0
        if steering is None and not dual and type(first) in _TENSORS:
            try:
                alike = self.forward.repeats.get(key := (options, first.numel()))
            except TypeError:
                alike = key = None  # the checks name the bad argument
            for repeat in alike.repeats if alike else ():
                if (results := repeat(tensors)) is not None:
                    return results
        elif steering is not None and steering.intercept is not None:
            if not any(map(is_sharded, tensors)):  # or else when each rank has its part
                return steering.intercept(
                    self.forward, self.readable(tensors), (options, False)
                )
        if not PLAIN.issuperset(map(type, tensors)) and any(map(wraps, tensors)):
            return self._dispatched(tensors, options)
        in_place = False
        for index in self._stateful:
            if tensors[index] is not None:
                in_place = True
        if _wants_gradients(tensors) or dual:
            if in_place:
                self.in_place.refuse_gradients(tensors)
            return list(differentiated(self.backward, tensors, options, steering))
        if in_place:
            results = self.in_place.eager(tensors, options)
        else:
            results, _ = self.forward(tensors, (options, False))
        if key:
            note_miss(self.forward, key, tensors, options)
        return results

    def _dispatched(self, tensors: Tensors, options: tuple[Any, ...]) -> Results:
        """Through PyTorch's dispatcher, where compilers and tensor subclasses see it."""
        if any(is_sharded(it) for it in tensors):
            from .pytorch.sharding import on_shards  # which is slow to import

            return on_shards(self, self.forward, tensors, options)
        tensors = self.readable(tensors)
        if any(tensors[it] is not None for it in self._stateful):
            if _wants_gradients(tensors):
                self.in_place.refuse_gradients(tensors)
            return self.in_place.compiled(tensors, options)
        return self.custom_ops(tensors, options, _wants_gradients(tensors))

    def readable(self, tensors: Tensors) -> Tensors:
        signature = self.forward.signature
        tensors = resolved(signature.inputs, tensors, signature.states)
        converted = self.convert(*tensors) if self.convert else tensors
        if self._stateful:
            self.in_place.refuse_copies(tensors, converted)
        return converted

    def _describe(self, tensors: Tensors, request: Any) -> Arguments:
        options, saving = request
        arguments = self.describe(*tensors, *options)
        arguments.values["saving"] = saving
        return arguments


def _wants_gradients(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for it in tensors:
            if it is not None and getattr(it, "requires_grad", False):
                return True
    return False


def autocast(*tensors: Any) -> Any:
    """The tensors in autocast's dtype where it is on, as for a matrix product."""
    if not any_autocast():
        return tensors

    def cast(it: Any) -> Any:
        if isinstance(it, torch.Tensor) and it.dtype in _CASTABLE:
            kind = it.device.type
            if kind != "meta" and torch.is_autocast_enabled(kind):
                return it.to(torch.get_autocast_dtype(kind))
        return it

    return [cast(it) for it in tensors]


_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
