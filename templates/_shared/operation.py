"""An operation: from a call's tensors to a cached launcher."""

import importlib
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .assumptions import Facts, broken, complaint
from .card import INTERPRETED, Card, card_of
from .checks import common_device, resolved
from .dispatch import Explanation, Variant, candidates, explanation
from .launcher import Launcher, Results
from .plan import DoesNotFit, Plan
from .signature import Arguments, Result, Signature, Tensors
from .steering import STEERING

if INTERPRETED:
    from .interpreted import Interpreted

CACHE_SIZE = 4096


@dataclass(frozen=True)
class Call:
    facts: Facts
    results: Sequence[Result | None]
    device: torch.device


@dataclass(frozen=True, slots=True)
class Decision:
    call: Call
    variant: Variant
    run: Callable[[Tensors, list[int]], Results]


def enabled(variable: str) -> bool:
    return os.environ.get(variable, "0").lower() not in ("", "0", "false", "no", "off")


def fingerprint(tensors: Any, options: Hashable) -> tuple[Hashable, list[int]]:
    """A key that decides all facts of a call, and the tensors' addresses."""
    key, pointers = [options], []
    for it in tensors:
        if it is None:
            key.append(None)
            pointers.append(0)
        else:
            pointer = it.data_ptr()
            lazy = it.is_neg() or it.is_conj()
            key.append((it.shape, it.stride(), it.dtype, it.device, pointer & 15, lazy))
            pointers.append(pointer)
    return tuple(key), pointers


class Operation:
    """Dispatches calls to the variants in `package`.

    `describe(*tensors, *options)` puts a call in the kernels' terms, and `convert` may
    first replace tensors that the kernels cannot read with copies. Neither runs once
    a call of the same kind is cached, unless there was a copy to make.
    """

    def __init__(
        self,
        package: str | None,
        describe: Callable[..., Arguments],
        convert: Callable[..., Tensors] | None = None,
    ) -> None:
        assert package is not None
        table = importlib.import_module(".table", package)
        self.package = package
        self.name: str = table.NAME
        self.signature: Signature = table.SIGNATURE
        self.variants: Sequence[Variant] = table.VARIANTS
        self.describe, self.convert = describe, convert
        self.cache: dict[Hashable, Decision] = {}
        self._lock = threading.Lock()

    def __call__(self, tensors: Tensors, options: tuple[Any, ...]) -> Results:
        """The declared outputs in order, with None for those that the call lacks."""
        steering, forced = STEERING.get(), None
        if steering is not None:
            if steering.intercept is not None:
                return steering.intercept(self, self.readable(tensors), options)
            forced = steering.forced.get(self.name)
            if steering.backend is not None:
                tensors = self.readable(tensors)
                call = self.inspect(tensors, options)
                run = self.choose(call, forced, steering.backend, steering.card).run
                return run(tensors, fingerprint(tensors, None)[1])
        try:
            key, pointers = fingerprint(tensors, (options, forced))
            decision = self.cache.get(key)
        except (AttributeError, TypeError, RuntimeError):
            decision = None  # the checks below name the bad argument
        if decision is None:
            tensors = self.readable(tensors)
            decision, pointers = self._decide(tensors, options, forced)
        if decision.variant.generic and not forced:
            self._refuse_if_strict(decision.call, decision.variant)
        return decision.run(tensors, pointers)

    def readable(self, tensors: Tensors) -> Tensors:
        tensors = resolved(self.signature.inputs, tensors)
        return self.convert(*tensors) if self.convert else tensors

    def inspect(self, tensors: Tensors, options: Sequence[Any]) -> Call:
        """Check a call, and find its facts."""
        arguments = self.describe(*tensors, *options)
        facts = self.signature.facts(arguments)
        device = common_device(self.signature.inputs, tensors)
        return Call(facts, self.signature.results(facts, arguments), device)

    def plan(self, launch: Callable[..., None], call: Call, card: Card) -> Plan:
        return Plan(launch, self.signature, call.facts, call.results, card)

    def eligible(self, call: Call, forced: str | None) -> list[Variant]:
        if forced is None:
            return candidates(self.variants, call.facts)
        for variant in self.variants:
            if variant.name == forced:
                for fact in broken(variant.assumptions, call.facts):
                    reason = complaint(fact, variant.assumptions[fact], call.facts)
                    raise ValueError(f"cannot force {forced} on this call: {reason}")
                return [variant]
        names = ", ".join(variant.name for variant in self.variants)
        raise ValueError(f"{self.name} has no variant {forced!r}; it has {names}")

    def choose(
        self,
        call: Call,
        forced: str | None,
        backend: Any = None,
        card: Card | None = None,
    ) -> Decision:
        """The best variant that fits the call's card, ready to run."""
        card, problem = card or card_of(call.device), None
        backend = backend or (Interpreted if INTERPRETED else Launcher)
        for variant in self.eligible(call, forced):
            if variant.generic and not forced:
                self._refuse_if_strict(call, variant)
            for launch in variant.launchers(self.package, card.architecture):
                try:
                    run = backend(self.plan(launch, call, card), call.device)
                    return Decision(call, variant, run)
                except DoesNotFit as unfit:
                    problem = unfit
        raise RuntimeError(f"{self.name} does not fit this card: {problem}")

    def explain(self, call: Call) -> Explanation:
        *better, chosen = candidates(self.variants, call.facts)
        for variant in better:
            if call.device.type != "cuda" or self._fits(variant, call):
                chosen = variant
                break
        return explanation(self.name, self.variants, chosen, call.facts)

    def _fits(self, variant: Variant, call: Call) -> bool:
        try:
            return bool(self.choose(call, variant.name))
        except RuntimeError:
            return False

    def _refuse_if_strict(self, call: Call, chosen: Variant) -> None:
        if enabled("KERNFIT_STRICT"):
            why = explanation(self.name, self.variants, chosen, call.facts)
            raise ValueError(f"KERNFIT_STRICT is set, and {why}")

    def _decide(
        self, tensors: Tensors, options: tuple[Any, ...], forced: str | None
    ) -> tuple[Decision, list[int]]:
        call = self.inspect(tensors, options)
        if call.device.type != "cuda" and not (
            INTERPRETED and call.device.type == "cpu"
        ):
            raise ValueError(
                f"{self.signature.inputs[0].name} is on {call.device}; expected a GPU. "
                "CPU tensors run if TRITON_INTERPRET=1 is set before Triton is imported"
            )
        key, pointers = fingerprint(tensors, (options, forced))
        decision = self.cache.get(key) or self.choose(call, forced)
        with self._lock:
            self.cache[key] = decision
            if len(self.cache) > CACHE_SIZE:
                del self.cache[next(iter(self.cache))]
        return decision, pointers
