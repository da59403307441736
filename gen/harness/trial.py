"""One call of an operation or of its gradients, beside the float64 truth."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kernfit.config.variants import Assumptions
from kernfit.family.loading import Source
from kernfit.harness import sampling
from kernfit.harness.cases import Case, completed
from kernfit.harness.loading import Package
from kernfit.harness.running import Runner
from kernfit.harness.states import Kept
from kernfit.spec import Given, Output, State


@dataclass(frozen=True)
class Outcome:
    runner: Runner
    results: dict[str, Tensor]
    steering: tuple[str | None, Any] = (None, None)  # the arguments of `Trial.run`
    storages: dict[str, Tensor] = field(default_factory=dict)  # copies, of the states


class Trial:
    def __init__(
        self,
        package: Package,
        source: Source,
        assumptions: Assumptions,
        case: Case,
        device: str,
        seed: int = 0,
    ) -> None:
        self.package, self.source, self.case = package, source, case
        self.function = package.function(source.folder.name)
        inputs = sampling.make_inputs(source, assumptions, case, device, seed)
        self.arguments = sampling.arguments_for(source, inputs)
        states = [getattr(inputs, it.name) for it in source.spec.all(State)]
        storages = [it.untyped_storage() for it in states if it is not None]
        self.states = {
            name: Kept(it)
            for name, it in sampling.leaves(self.arguments)
            if not it.is_meta and any(it.untyped_storage() is own for own in storages)
        }
        self.encoded = {it for it in self.states if ".tensors[" in it}
        self.assumptions, self.device, self.seed = assumptions, device, seed
        self.upstream: dict[str, Tensor] = {}
        self.through: list[torch.dtype] = []

    def run(self, forced: str | None, gpu: Any = None) -> Outcome:
        """On poisoned memory, planned for `gpu`. Tensors without data only plan."""
        steering = self.package.runtime("steering")
        # On a hard sample, a late launch may mend what an earlier one wrote.
        runner = Runner(
            self.package, self.source.name, self._saves_nothing(), bool(self.case.hard)
        )
        choice = {self.source.name: forced} if forced else {}
        self._restore()
        with steering.steered(steering.Steering(choice, backend=runner, gpu=gpu)):
            results = self.evaluate(self.function, self.arguments)
        states = [it.tensor for it in self.states.values()]
        results = {  # the next run restores a state that is also a result
            name: it.clone() if any(it is state for state in states) else it
            for name, it in results.items()
        }
        return Outcome(runner, results, (forced, gpu), self._storages())

    def replayed(self, outcome: Outcome) -> Outcome:
        """On a GPU, the same launches once more, from the states as they first were."""
        self._restore()
        outcome.runner.replay()
        return replace(outcome, storages=self._storages())

    def _restore(self) -> None:
        for it in self.states.values():
            it.restore()

    def _storages(self) -> dict[str, Tensor]:
        return {name: it.storage.clone() for name, it in self.states.items()}

    def redrawn(self, seed: int) -> "Trial":
        """The same call on other numbers."""
        return Trial(
            self.package, self.source, self.assumptions, self.case, self.device, seed
        )

    def _saves_nothing(self) -> bool:
        """Whether these are gradients that read no result of the forward pass."""
        return self.source.is_backward and not any(
            self.case.values.get(it.when or "", True)
            for it in self.source.spec.all(Given)
            if not it.name.startswith("d_")
        )

    def evaluate(
        self, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The results by name, or for a backward variant the gradients."""
        if not self.source.is_backward:
            return dict(sampling.leaves(function(**arguments), "result"))
        arguments = sampling.mapped(Tensor.detach, arguments)
        floating = [
            it
            for it in sampling.leaves(arguments)
            if it[1].is_floating_point() or it[1].is_complex()
        ]
        inputs = {name: it.requires_grad_() for name, it in self._some(floating)}
        returned = list(sampling.leaves(function(**arguments), "result"))
        self.through = self.through or [it.dtype for _, it in returned]
        results = dict(self._some(returned))
        for name, it in results.items():
            if name not in self.upstream:
                seed = 1000 * (self.seed + 1) + len(self.upstream)
                drawn = torch.empty_like(it, device="meta" if it.is_meta else "cpu")
                drawn.normal_(generator=torch.Generator().manual_seed(seed))
                self.upstream[name] = drawn.to(it.device)
        live = [name for name, it in results.items() if it.requires_grad]
        gradients = torch.autograd.grad(
            [results[it] for it in live],
            list(inputs.values()),
            [self.upstream[it].to(results[it].dtype) for it in live],
            materialize_grads=True,
        )
        return {
            f"the gradient of {name}": it
            for name, it in zip(inputs, gradients, strict=True)
        }

    def _some(self, items: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        if not self.case.subset:
            return items
        chance = random.Random(self.case.subset)
        return [it for it in items if chance.random() < 0.5] or [chance.choice(items)]

    @functools.cached_property
    def _reference(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Its results, and the states as it leaves them."""
        reference = sampling.reference_of(self.source.folder).reference
        self._restore()
        arguments = sampling.mapped(
            lambda it: it.clone() if (wide := sampling.widened(it)) is it else wide,
            self.arguments | self._first_decoded,
        )
        results, after = self.evaluate(reference, arguments), sampling.leaves(arguments)
        kept = {*self.states, *self._first_decoded} - self.encoded
        return results, {name: it for name, it in after if name in kept}

    def _decoded(self, storages: dict[str, Tensor]) -> dict[str, Tensor]:
        """The plain states that an argument with `tensors` stands for, with these contents."""
        if not self.encoded:
            return {}
        for name in self.encoded:
            self.states[name].storage.copy_(storages[name])
        return sampling.reference_of(self.source.folder).decoded(self.arguments)

    @functools.cached_property
    def _first_decoded(self) -> dict[str, Tensor]:
        return self._decoded({name: it.before for name, it in self.states.items()})

    @functools.cached_property
    def changed(self) -> dict[str, Tensor]:
        """For each state, a mask of the elements that the reference changes. Any
        element of an encoded one may."""
        before = {name: it.within(it.before) for name, it in self.states.items()}
        return {
            name: (
                torch.ones_like(it, dtype=torch.bool)
                if name in self.encoded
                else self._reference[1][name] != it
            )
            for name, it in (before | self._first_decoded).items()
        }

    def _compared(self, states: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of a state only what changes, so that the rest cannot dilute an error. The rest
        of a decoded one may be rounded anew, so it is compared too, apart."""
        parts = {name: it[self.changed[name]] for name, it in states.items()}
        return parts | {
            f"the rest of {name}": states[name][~self.changed[name]]
            for name in self._first_decoded
        }

    @functools.cached_property
    def truth(self) -> dict[str, Tensor]:
        results, states = self._reference
        return results | self._compared(states)

    def strays(self, outcome: Outcome) -> list[str]:
        """What changed in a state's storage, and should not have."""
        places = "in {} that the reference leaves alone", "in the gaps or margins of {}"
        return [
            f"{count} elements changed {place.format(name)}"
            for name, it in self.states.items()
            for count, place in zip(
                it.strays(outcome.storages[name], self.changed[name]),
                places,
                strict=True,
            )
            if count
        ]

    def errors(self, outcome: Outcome) -> dict[str, tuple[float, float]]:
        """Each result's error, and what is allowed.

        A gradient is no more exact than the least exact result that it comes through.
        """
        errors = {}
        states = {
            name: it.within(outcome.storages[name])
            for name, it in self.states.items()
            if name not in self.encoded
        }
        results = outcome.results | self._compared(
            states | self._decoded(outcome.storages)
        )
        for name in self.truth | results:
            result, truth = results.get(name), self.truth.get(name)
            if result is None or truth is None:
                errors[name] = math.inf, 1.0
                continue
            done = outcome.runner.written.get(result.data_ptr())
            if done is not None and result.shape == truth.shape:
                result, truth = result.flatten()[done], truth.flatten()[done]
            if result.dtype == torch.float16 and result.shape == truth.shape:
                # A number beyond fp16's range is right as infinity.
                beyond = result.isinf() & (result == truth.to(result.dtype))
                result, truth = (it.masked_fill(beyond, 0) for it in (result, truth))
            allowed = sampling.tolerance(
                self.source, self.case, result.dtype, *self.through
            )
            errors[name] = sampling.relative_error(result, truth), allowed
        return errors

    def wrong_dtypes(self, outcome: Outcome) -> list[str]:
        """How the results' dtypes differ from those that the family declares."""
        values = completed(self.source.spec, self.case.values)
        outputs = self.source.spec.all(Output)
        found = [
            (output.name, output, it.dtype)
            for output, it in zip(outputs, outcome.runner.plan.results, strict=False)
            if it
        ]
        public = [it for _, it, _ in found if it.public]
        if not self.source.is_backward and len(public) == len(outcome.results):
            returned = zip(outcome.results.items(), public, strict=True)
            found += [(name, output, it.dtype) for (name, it), output in returned]
        return [
            f"{name} has dtype {dtype}, not {expected}"
            for name, output, dtype in found
            if dtype
            != (expected := getattr(torch, values.get(output.dtype, output.dtype)))
        ]
