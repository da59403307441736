"""Compiles the specialized variants before any call needs them."""

import copy
import importlib
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ..arithmetic import cdiv
from ..assumptions import AtMost, MultipleOf, Product, broken
from ..launch.compiler import identity
from ..launch.gpu import INTERPRETED, Gpu, gpu_of
from ..launch.launcher import Launcher
from ..launch.plan import DoesNotFit, Plan
from ..launch.threads import compiler_pool, make_shareable
from ..signature import MAX_OFFSET, Arguments, Signature
from .variants import Variant, candidates

# Kernels are compiled separately for 1 and for multiples of 4, 8 and 16, and launch code
# switches at thresholds, so each power of two gets odd sizes and round ones.
SIZES = sorted(
    {n for k in range(18) for n in (2**k, 2**k + 1, 3 * 2**k)} | {260, 264, 4100, 4104}
)
MOST_OF_ONE = 30000  # calls planned for a variant, of one model
MOST_CALLS = 6000  # and of any
MOST_KERNELS = 128  # compiled for a variant, unless one model needs more

Values = dict[str, Any]
Options = Mapping[str, Sequence[Any]]


def _rows(options: Options, most: int) -> Iterator[Values]:
    """All combinations, or if they are too many, a fixed sample."""
    if math.prod(map(len, options.values())) <= most:
        for row in itertools.product(*options.values()):
            yield dict(zip(options, row, strict=True))
        return
    chance = random.Random(0)

    def skew(values: Sequence[Any]) -> int:
        """Small sizes are drawn more often, or most calls would be too large."""
        return chance.choice((1, 3, 9)) if len(values) > 8 else 1

    for _ in range(most):
        yield {
            name: it[int(len(it) * chance.random() ** skew(it))]
            for name, it in options.items()
        }


def _of_one_model(starts: list[Values], varied: Options) -> Iterator[Values]:
    """Calls with a start's dtypes and weights, at any batch and length."""
    for start in starts:
        yield start
        yield from (start | it for it in _rows(varied, MOST_OF_ONE // len(starts)))


def _of_any_model(starts: list[Values], options: Options) -> Iterator[Values]:
    """Each start's neighbours on every axis, then calls from all over."""
    for start in starts:
        for name, values in options.items():
            yield from (start | {name: it} for it in values)
    yield from _rows(options, MOST_CALLS)


class Warming:
    """The kernels that calls of one variant can need, or only those like the calls with
    the facts `seen`. It takes no tensor to plan a call."""

    def __init__(
        self,
        table: Any,
        variant: Variant,
        extras: Mapping[str, Any],
        gpu: Gpu,
        seen: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.signature: Signature = table.SIGNATURE
        self.seen = seen
        self.table, self.variant, self.extras, self.gpu = table, variant, extras, gpu
        self.launchers = variant.launchers(table.__package__, gpu.architecture)

    def plans(self, launch: Callable[..., None]) -> list[Plan]:
        """A plan of one launch for each distinct compilation, the likeliest first."""
        found: dict[Hashable, Plan] = {}
        options = self._options()
        varying = [it for it in (*self.extras["varying"], "saving") if it in options]
        starts = self._starts(options)
        if self.seen:
            optional = {it.when for it in self.signature.inputs}
            flags = self.signature.choices.keys() - optional
            varying = [it for it in varying if it not in flags]
            held = [it for it in options if it not in varying]
            kinds = {tuple(map(it.get, held)): it for it in self.seen}
            starts = [starts[0] | dict(it) for it in kinds.values()]
        varied = {it: options[it] for it in varying}
        for facts in self._calls(_of_one_model(starts, varied)):
            self._add(found, launch, facts)
        for facts in self._calls(_of_any_model(starts, options)):
            if self.seen or len(found) >= MOST_KERNELS:
                break
            self._add(found, launch, facts)
        return list(found.values())

    def _add(
        self, found: dict[Hashable, Plan], launch: Callable[..., None], facts: Values
    ) -> None:
        results = self.signature.results(facts, Arguments([]))
        try:
            plan = Plan(launch, self.signature, facts, results, self.gpu)
        except (DoesNotFit, ValueError):
            return
        steps = {identity(it): it for it in plan.launches}
        new = [key for key in steps if key not in found]
        if new and candidates(self.table.VARIANTS, facts)[0] is self.variant:
            for key in new:
                found[key] = copy.copy(plan)
                found[key].launches = [steps[key]]

    def _options(self) -> dict[str, Sequence[Any]]:
        """The values to try for each axis and switch."""
        signature, assumed = self.signature, self.variant.assumptions
        fixed = signature.placeholders() | dict(assumed)
        operands = [*signature.inputs, *signature.outputs]
        absent = [
            it
            for it in signature.inputs
            if it.when in assumed and not assumed[it.when or ""]
        ]
        used = {n for it in operands if it not in absent for n in (*it.dims, it.dtype)}
        unused = {n for it in absent for n in (*it.dims, it.dtype)} - used
        dims = [d for it in operands for d in it.dims if d not in signature.derived]
        options: dict[str, Sequence[Any]] = {}
        for name in dict.fromkeys([*dims, *signature.choices, *self.extras["sizes"]]):
            limit = assumed.get(name)
            most = signature.maxima.get(name, MAX_OFFSET)
            if isinstance(limit, MultipleOf):
                sizes = {cdiv(it, limit.n) * limit.n for it in SIZES}
                options[name] = sorted(it for it in sizes if it <= most)
            elif isinstance(limit, AtMost):
                options[name] = sorted({min(it, limit.n, most) for it in SIZES})
            elif name in assumed or name in unused:
                options[name] = [fixed[name]]
            else:
                sizes = {min(it, most) for it in SIZES}
                options[name] = signature.choices.get(name) or sorted(sizes)
        return options | dict.fromkeys(self.extras["switches"], (True, False))

    def _starts(self, options: Options) -> list[Values]:
        """The samples, with the family's usual value for what they leave out."""
        starts = []
        for sample in self.extras["samples"].get(self.variant.name, [{}]):
            start: Values = {}
            for name, usual in self.extras["usual"].items():
                usual = start.get(usual, usual)  # a dtype may follow another
                allowed = options.get(name, [usual])
                if isinstance(usual, int) and name not in self.signature.choices:
                    usual = min(allowed, key=lambda it: abs(it - usual))
                start[name] = sample.get(
                    name, usual if usual in allowed else allowed[0]
                )
            starts.append(
                {name: it[0] for name, it in options.items()} | start | sample
            )
        return starts

    def _calls(self, rows: Iterable[Values]) -> Iterator[Values]:
        signature, assumed = self.signature, self.variant.assumptions
        states = [it for it in signature.inputs if it.name in signature.states]
        for values in rows:
            call = SimpleNamespace(**self.extras["scalars"] | values)
            if not all(rule(call) for _, rule in signature.rules):
                continue
            for name, formula in signature.derived.items():
                setattr(call, name, formula(call))
            if values.get("saving") and any(
                not it.when or getattr(call, it.when) for it in states
            ):
                continue  # a call that changes a state has no gradients
            dense, padded = (self._laid_out(vars(call), it) for it in (1, 16))
            for facts in [dense] if dense == padded else [dense, padded]:
                if not broken(assumed, facts):
                    yield facts

    def _laid_out(self, values: Values, padding: int) -> Values:
        """With the strides: those assumed or seen, and others as multiples of `padding`."""
        signature, assumed = self.signature, self.variant.assumptions
        facts, reach = dict(values), 0
        for operand in (*signature.inputs, *signature.given, *signature.outputs):
            if operand.when and not values[operand.when]:
                continue
            is_input, extent = operand in signature.inputs, 1
            for dim in reversed(operand.dims):
                fact = f"{operand.name}_stride_{dim}"
                stride, seen = assumed.get(fact), facts.pop(fact, None)
                if isinstance(stride, Product):
                    stride = stride.value(values)
                elif seen is not None:
                    stride = seen
                elif not isinstance(stride, int):
                    n = stride.n if isinstance(stride, MultipleOf) else 1
                    n = math.lcm(n, padding) if is_input and extent > 1 else n
                    stride = cdiv(extent, n) * n
                if values[dim] > 1:
                    extent = max(extent, values[dim] * stride)
                    if is_input or operand.name in signature.strided:
                        facts[fact] = stride
            reach = max(reach, extent)
        facts["index_bits"] = 32 if reach <= MAX_OFFSET else 64
        return facts


def _load(plan: Plan, device: torch.device) -> bool:
    try:
        Launcher(plan, device)
    except DoesNotFit:
        return False
    return True


def _table(package: str | None, name: str) -> Any:
    return importlib.import_module(f".{name}.table", package)


def _seen(package: str | None, name: str, variant: Variant) -> list[Mapping[str, Any]]:
    """The facts of the variant's recent calls."""
    forward = name.removesuffix("_backward")
    operation = importlib.import_module(f".{forward}.op", package).OPERATION
    found = operation.forward if name == forward else operation.backward.dispatcher
    return [it.call.facts for it in list(found.cache.values()) if it.variant is variant]


def warm_up(
    package: str | None,
    operations: Mapping[str, Mapping[str, Any]],
    names: Sequence[str],
    backward: bool,
    device: torch.device | str | int | None,
    seen: bool,
) -> int:
    """See `ops.warmup`."""
    known = [it for it in operations if not it.endswith("_backward")]
    wanted: dict[str, set[str]] = {}  # each operation's variants, with "" for all
    for label in names or known:
        name, _, variant = str(label).partition("/")
        if name not in known:
            raise ValueError(
                f"no operation {name!r}; this package has {', '.join(known)}"
            )
        variants = [it.name for it in _table(package, name).VARIANTS if not it.generic]
        if variant and variant not in variants:
            raise ValueError(
                f"{name} has no specialized variant {variant!r}; it has {', '.join(variants)}"
            )
        for each in [name, f"{name}_backward"][: 1 + bool(backward)]:
            wanted.setdefault(each, set()).add(variant)
    if INTERPRETED:
        return 0
    device = torch.device("cuda" if device is None else device)
    if device.type != "cuda":
        raise ValueError(f"device is {device}; expected a GPU")
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())

    waiting = []
    for name in filter(wanted.__contains__, operations):
        table = _table(package, name)
        for it in table.VARIANTS:
            if it.dispatched and not it.generic and wanted[name] & {"", it.name}:
                calls = _seen(package, name, it) if seen else []
                if calls or not seen:
                    extras = operations[name]
                    waiting.append(Warming(table, it, extras, gpu_of(device), calls))
    return _compile(waiting, device)


def _compile(waiting: list[Warming], device: torch.device) -> int:
    count, pool = 0, compiler_pool()
    try:
        while waiting:
            loads = []
            for warming in waiting:
                plans = warming.plans(warming.launchers.pop(0))
                for plan in plans:
                    make_shareable(plan.launches[0], device)
                loads.append([pool.submit(_load, it, device) for it in plans])
            fits = [[it.result() for it in each] for each in loads]
            count += sum(map(sum, fits))
            # Where a tuned module does not fit, calls go to the untuned one.
            waiting = [
                warming
                for warming, fit in zip(waiting, fits, strict=True)
                if warming.launchers and not all(fit)
            ]
    finally:
        pool.shutdown(cancel_futures=True)
    return count
