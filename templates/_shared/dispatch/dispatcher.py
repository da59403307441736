"""From a call's tensors to a cached launcher of the right variant."""

import functools
import importlib
import itertools
import operator
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..assumptions import Facts, broken, complaint
from ..checks import ValueCheck, check_states, common_device, value_checks
from ..launch.gpu import INTERPRETED, Gpu, gpu_of
from ..launch.launcher import Launcher, Results
from ..launch.plan import DoesNotFit, Plan
from ..signature import Arguments, Result, Signature, Tensors
from ..tracing.integers import Untraceable
from ..tracing.shortcuts import Shortcuts
from .fingerprints import Fingerprints, Key, fingerprint, stand_ins
from .overlap import Spans, refuse_overlaps, spans_of
from .recording import record
from .slabs import in_slabs
from .steering import STEERING
from .variants import Explanation, Variant, candidates, explanation, matching

if INTERPRETED:
    from ..interpreter.interpreted import Interpreted

CACHE_SIZE = 4096
MOST_SHORTCUTS = 256


# Neither of these is ever changed, but a frozen class is slow to make.
@dataclass(slots=True)
class Call:
    facts: Facts
    results: Sequence[Result | None]
    device: torch.device
    spans: Spans | None = None


@dataclass(slots=True)
class Decision:
    call: Call
    variant: Variant
    run: Callable[[Tensors, list[int]], Results]


Found = tuple[Decision, list[int]]  # with the tensors' addresses


def enabled(variable: str) -> bool:
    return os.environ.get(variable, "0").lower() not in ("", "0", "false", "no", "off")


@functools.cache
def _with_portable(gpu: Gpu) -> list[Gpu]:
    """Where a variant's kernels in Gluon do not fit, it is planned without them."""
    return list(dict.fromkeys([gpu, replace(gpu, gluon_capability=0)]))


class Dispatcher:
    """Serves calls with the variants in `package`.

    `describe(tensors, options)` puts a call in the kernels' terms, and `readable` first
    replaces tensors that kernels cannot read with copies. Neither runs once a call of
    the same kind is cached, unless there was a copy to make. A call that differs from
    earlier ones only in sizes and strides is decided by a trace of theirs, if one holds.

    `independent` names a size along which a call can be cut into separate calls.
    Under `KERNFIT_CHECK`, each of `checks` runs if the input of its name is given.
    """

    def __init__(
        self,
        package: str,
        describe: Callable[[Tensors, Any], Arguments],
        readable: Callable[[Tensors], Tensors],
        independent: str | None = None,
        checks: Mapping[str, ValueCheck] | None = None,
    ) -> None:
        table = importlib.import_module(".table", package)
        self.package = package
        self.name: str = table.NAME
        self.signature: Signature = table.SIGNATURE
        self.variants: list[Variant] = table.VARIANTS
        self.describe, self.readable = describe, readable
        self.independent = independent
        if independent and any(
            it.dims[:1] != (independent,) for it in self.signature.outputs
        ):
            raise ValueError(
                f"independent is {independent!r}; expected the first dimension "
                f"of every output of {self.name}"
            )
        self.cache: dict[Hashable, Decision] = {}
        self.shortcuts: dict[Hashable, Shortcuts] = {}
        self.repeats: dict[Hashable, Any] = {}  # see repeats.py
        self._fingerprints = Fingerprints()
        self._lock = threading.Lock()
        self._checked = value_checks(self.signature, checks or {})

    def __call__(
        self, tensors: Tensors, options: Hashable, found: Found | None = None
    ) -> tuple[Results, Facts]:
        """The declared outputs in order, with None for those that the call lacks."""
        steering, forced = STEERING.get(), None
        if steering is not None:
            forced = steering.forced.get(self.name)
            if steering.backend is not None:
                tensors = self.readable(tensors)
                call = self.inspect(tensors, options)
                run = self.choose(call, forced, steering.backend, steering.gpu).run
                return run(tensors, fingerprint(tensors, None)[1]), call.facts
        if (found := found or self.find(tensors, options, forced)) is None:
            given, tensors = tensors, self.readable(tensors)
            if any(map(operator.is_not, given, tensors)):
                found = self.find(tensors, options, forced)
        decision, pointers = found or self._decide(tensors, options, forced)
        if decision.variant.generic and not forced:
            self._refuse_if_strict(decision.call)
        facts, spans = decision.call.facts, decision.call.spans
        if spans:
            refuse_overlaps(self.signature, tensors, spans, pointers)
        for index, check in self._checked:
            if tensors[index] is not None and enabled("KERNFIT_CHECK"):
                names = (it.name for it in self.signature.inputs)
                check(dict(zip(names, tensors, strict=False)), facts)
        return decision.run(tensors, pointers), facts

    def find(
        self, tensors: Tensors, options: Hashable, forced: str | None = None
    ) -> Found | None:
        """The decision for a valid call whose tensors are readable, if it takes no planning."""
        try:
            key, pointers = self._fingerprints.of(tensors, (options, forced))
            decision = self.cache.get(key)
        except (AttributeError, TypeError, RuntimeError):
            return None  # the checks name the bad argument
        decision = decision or self._shortcut(key)
        return None if decision is None else (decision, pointers)

    def switches(self, decision: Decision, tensors: Tensors) -> list[str]:
        """The environment's variables that can change what this call does."""
        checked = any(tensors[index] is not None for index, _ in self._checked)
        strict = decision.variant.generic
        return ["KERNFIT_STRICT"] * strict + ["KERNFIT_CHECK"] * checked

    def inspect(self, tensors: Tensors, options: Hashable) -> Call:
        """Check a call, and find its facts."""
        arguments = self.describe(tensors, options)
        facts = self.signature.facts(arguments)
        check_states(self.signature, tensors)
        device = common_device(self.signature.inputs, tensors)
        results = self.signature.results(facts, arguments)
        return Call(facts, results, device, spans_of(self.signature, tensors))

    def choose(
        self,
        call: Call,
        forced: str | None,
        backend: Any = None,
        gpu: Gpu | None = None,
    ) -> Decision:
        """The best variant that fits the call's GPU, ready to run."""
        gpu, problem = gpu or gpu_of(call.device), None
        backend = backend or (Interpreted if INTERPRETED else Launcher)
        for variant in self._eligible(call, forced):
            if variant.generic and not forced:
                self._refuse_if_strict(call)
            launchers = variant.launchers(self.package, gpu.architecture)
            for each, launch in itertools.product(_with_portable(gpu), launchers):
                plan_for = functools.partial(
                    Plan, launch, self.signature, results=call.results, gpu=each
                )
                try:
                    plan = in_slabs(
                        plan_for, call.facts, self.independent, variant.assumptions
                    )
                    return Decision(call, variant, backend(plan, call.device))
                except DoesNotFit as unfit:
                    problem = unfit
        raise DoesNotFit(f"{self.name} does not fit this GPU: {problem}")

    def explain(self, call: Call) -> Explanation:
        """On a GPU this compiles, as only that tells whether a variant fits."""
        *better, chosen = candidates(self.variants, call.facts)
        for variant in better:
            try:
                if call.device.type == "cuda":
                    self.choose(call, variant.name)
            except DoesNotFit:
                continue
            chosen = variant
            break
        return explanation(self.name, self.variants, chosen, call.facts)

    def _eligible(self, call: Call, forced: str | None) -> Iterable[Variant]:
        if forced is None:
            return matching(self.variants, call.facts)
        for variant in self.variants:
            if variant.name == forced:
                for fact in broken(variant.assumptions, call.facts):
                    reason = complaint(fact, variant.assumptions[fact], call.facts)
                    raise ValueError(f"cannot force {forced} on this call: {reason}")
                return [variant]
        names = ", ".join(variant.name for variant in self.variants)
        raise ValueError(f"{self.name} has no variant {forced!r}; it has {names}")

    def _refuse_if_strict(self, call: Call) -> None:
        if enabled("KERNFIT_STRICT"):
            why = explanation(self.name, self.variants, self.variants[-1], call.facts)
            raise NotSpecialized(f"KERNFIT_STRICT is set, and {why}")

    def _runnable(self, tensors: Tensors, options: Hashable) -> Call:
        call = self.inspect(tensors, options)
        kind = call.device.type
        if kind != "cuda" and not (INTERPRETED and kind == "cpu"):
            raise ValueError(
                f"{self.signature.inputs[0].name} is on {call.device}; expected a GPU. "
                "CPU tensors run if TRITON_INTERPRET=1 is set before Triton is imported"
            )
        return call

    def _kept(self, key: Key, decision: Decision) -> Decision:
        with self._lock:
            self.cache[key] = decision
            if len(self.cache) > CACHE_SIZE:
                del self.cache[next(iter(self.cache))]
        return decision

    def _shortcut(self, key: Key) -> Decision | None:
        ((kind, numbers),) = key
        shortcuts = self.shortcuts.get(kind)
        if shortcuts is None or (decision := shortcuts.find(numbers)) is None:
            return None
        record(self.name, decision.call.facts)
        return self._kept(key, decision)

    def _decide(self, tensors: Tensors, options: Hashable, forced: str | None) -> Found:
        call = self._runnable(tensors, options)
        key, pointers = self._fingerprints.of(tensors, (options, forced))
        record(self.name, call.facts)
        decision = self._kept(key, self.choose(call, forced))

        def decide(numbers: list[Any]) -> Decision:
            views = stand_ins(tensors, numbers)
            if any(map(operator.is_not, views, self.readable(views))):
                raise Untraceable("`convert` replaces a tensor")
            return self.choose(self._runnable(views, options), forced)

        ((kind, numbers),) = key
        with self._lock:
            if kind in self.shortcuts:
                self.shortcuts[kind].learn(decide, numbers, decision)
            else:
                self.shortcuts[kind] = Shortcuts(numbers)
            if len(self.shortcuts) > MOST_SHORTCUTS:
                del self.shortcuts[next(iter(self.shortcuts))]
        return decision, pointers


class NotSpecialized(RuntimeError, ValueError):
    """A call fell to the generic variant under `KERNFIT_STRICT=1`."""
