"""An operation as custom ops, for `torch.compile`. Eager calls do not come here."""

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dispatch.dispatcher import Dispatcher
from ..launch.launcher import Results
from ..signature import Arguments, Tensors
from .gradients import Backward, only_once

TYPES = {
    torch.Tensor: "Tensor",
    float: "float",
    int: "int",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}
TYPES |= {kind | None: f"{name}?" for kind, name in TYPES.items()}  # type: ignore[misc]

ABSENT = torch.uint8  # a custom op cannot return None, so an empty tensor stands in


def _filled(results: Tensors, like: torch.Tensor) -> list[torch.Tensor]:
    return [like.new_empty(0, dtype=ABSENT) if it is None else it for it in results]


def emptied(results: Sequence[torch.Tensor]) -> Results:
    return [None if it.dtype == ABSENT else it for it in results]


def namespace(folder: str | None) -> str:
    """For the custom ops of the generated package that has this folder."""
    package = str(folder).rpartition(".")[0]
    digest = hashlib.sha256(package.encode()).hexdigest()[:6]
    return re.sub(r"\W", "_", f"kernfit_{package}_{digest}", flags=re.ASCII)


class CustomOps:
    """`op` and `backward_op` live in a namespace of the package's own.

    They serve calls without a state, and have no parameter for one.
    """

    def __init__(
        self,
        forward: Dispatcher,
        backward: Backward,
        describe: Callable[..., Arguments],
    ) -> None:
        self.forward, self.backward = forward, backward
        absent = forward.signature.stateful()
        self.kept = [it for it in range(len(backward.inputs)) if it not in absent]
        self.count = len(self.kept)
        self.name = name = f"{namespace(forward.package)}::{forward.name}"
        parameters = inspect.signature(describe).parameters.values()
        self.names = [it.name for it in parameters]
        self.types = [TYPES[it.annotation] for it in parameters]
        schema = "".join(
            f"{TYPES[it.annotation]} {it.name}, "
            for index, it in enumerate(parameters)
            if index not in absent
        )

        self.op = torch.library.custom_op(
            name,
            self._run,
            mutates_args=(),
            schema=f"({schema}bool saving) -> Tensor[]",
        )
        self.op.register_fake(self._shapes)
        self.op.register_autograd(self._differentiate, setup_context=self._save)
        extra = "Tensor?[] saved, Tensor?[] upstream, bool[] needs"
        self.backward_op = torch.library.custom_op(
            f"{name}_backward",
            self._run_backward,
            mutates_args=(),
            schema=f"({schema}{extra}) -> Tensor[]",
        )
        self.backward_op.register_fake(self._gradient_shapes)

    def __call__(
        self, tensors: Tensors, options: Sequence[Any], saving: bool
    ) -> Results:
        return emptied(self.op(*self._own(tensors), *options, saving))

    def results(self, tensors: Any, request: Any) -> list[torch.Tensor]:
        return _filled(self.forward(tensors, request)[0], tensors[0])

    def shapes(self, tensors: Any, request: Any) -> list[torch.Tensor]:
        arguments = self.forward.describe(tensors, request)
        signature, like = self.forward.signature, tensors[0]
        results = signature.results(signature.bind(arguments), arguments)
        return _filled(
            [it and like.new_empty(it.shape, dtype=it.dtype) for it in results], like
        )

    def _own(self, inputs: Sequence[Any]) -> list[Any]:
        """Of something for each input, what belongs to the ops' parameters."""
        return [inputs[it] for it in self.kept]

    def _all(self, args: Sequence[Any], absent: Any = None) -> list[Any]:
        """The reverse of `_own`."""
        given = dict(zip(self.kept, args, strict=False))
        return [given.get(it, absent) for it in range(len(self.backward.inputs))]

    def _split(self, args: Sequence[Any]) -> tuple[Tensors, tuple[Any, ...]]:
        return self._all(args), (tuple(args[self.count : -1]), args[-1])

    def _run(self, *args: Any) -> list[torch.Tensor]:
        return self.results(*self._split(args))

    def _shapes(self, *args: Any) -> list[torch.Tensor]:
        return self.shapes(*self._split(args))

    def _save(
        self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]
    ) -> None:
        tensors, request = self._split(inputs)
        facts = self.forward.signature.bind(self.forward.describe(tensors, request))
        saved = self.backward.saved(emptied(output), facts)
        ctx.save_for_backward(*self._own(tensors), *saved)
        ctx.options = request[0]
        ctx.public = [
            f"d_{name}" in self.backward.given and it.dtype != ABSENT
            for name, it in zip(self.backward.outputs, output, strict=True)
        ]

    def _differentiate(self, ctx: Any, upstream: Tensors) -> tuple[Any, ...]:
        stored = ctx.saved_tensors
        tensors, saved = stored[: self.count], list(stored[self.count :])
        upstream = [
            it if public else None
            for it, public in zip(upstream, ctx.public, strict=True)
        ]
        needs = list(ctx.needs_input_grad[: self.count])
        with torch.no_grad():
            gradients = emptied(
                self.backward_op(*tensors, *ctx.options, saved, upstream, needs)
            )
        gradients = only_once(self.forward.name, gradients, [*tensors, *upstream])
        return *gradients, *[None] * (len(ctx.options) + 1)

    def _run_backward(self, *args: Any) -> list[torch.Tensor]:
        tensors, options = args[: self.count], args[self.count : -3]
        saved, upstream, needs = args[-3:]
        gradients = self.backward(
            self._all(tensors), options, saved, upstream, self._all(needs, False)
        )
        wanted = zip(self._own(gradients), tensors, needs, strict=True)
        # Exactly what `_gradient_shapes` promises, whatever `around_backward` did.
        return _filled(
            [
                it.to(like.dtype).contiguous() if need and it is not None else None
                for it, like, need in wanted
            ],
            args[0],
        )

    def _gradient_shapes(self, *args: Any) -> list[torch.Tensor]:
        wanted = zip(args[: self.count], args[-1], strict=True)
        return _filled(
            [it.new_empty(it.shape) if need else None for it, need in wanted], args[0]
        )
