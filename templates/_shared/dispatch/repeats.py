"""A call without gradients that keeps coming gets a function of its own, with no loop in it."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..launch.launcher import Launcher, Results
from ..private_torch import (
    current_device,
    current_stream,
    empty_on_gpu,
    increment_versions,
)
from ..private_triton import STREAM, profiled
from ..signature import Tensors
from .dispatcher import Decision, Dispatcher, enabled
from .fingerprints import MOST_ALIKE, guard_of
from .overlap import Spans, layout_of, overlap

FIRST = 16  # calls that pay for making one
MOST_KEYS = 1024
MOST_ADDRESSES = 128  # tuples of them, for one call: about one for each layer

Repeat = Callable[[Tensors], Results | None]  # None for a call that is not its own
Name = Callable[[Any], str]


@dataclass(slots=True)
class Alike:
    """The calls with the same options, and as many elements in their first tensor."""

    repeats: tuple[Repeat, ...] = ()
    misses: int = 0


def note_miss(
    dispatcher: Dispatcher, key: Hashable, tensors: Tensors, options: Any
) -> None:
    """Count a valid call that missed the fast path. Failures to build one back off."""
    if (alike := dispatcher.repeats.get(key)) is None:
        if len(dispatcher.repeats) >= MOST_KEYS:
            dispatcher.repeats.clear()
        alike = dispatcher.repeats[key] = Alike()
    alike.misses = misses = alike.misses + 1
    if misses >= FIRST and not misses & (misses - 1):
        found = dispatcher.find(tensors, (options, False))
        if found and (repeat := _repeat(dispatcher, tensors, *found)):
            if len(alike.repeats) < MOST_ALIKE:
                alike.misses = 0
            alike.repeats = repeat, *alike.repeats[: MOST_ALIKE - 1]


def _repeat(
    dispatcher: Dispatcher, tensors: Tensors, decision: Decision, pointers: list[int]
) -> Repeat | None:
    given = {at: it for at, it in enumerate(tensors) if it is not None}
    if (guard := guard_of(list(given.values()))) is None:
        return None
    constants: list[Any] = []

    def name(value: Any) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    refusals = [f"t{at} is not None" for at in range(len(tensors)) if at not in given]
    refusals.append(f"not {name(guard)}({', '.join(f't{at}' for at in given)})")
    if any(it.requires_grad for it in given.values()):
        refusals.append(f"{name(torch.is_grad_enabled)}()")
    for variable in dispatcher.switches(decision, tensors):
        refusals.append(f"{name(enabled)}({name(variable)})")
    lines = [
        "".join(f"t{at}, " for at in range(len(tensors))) + "= tensors",
        f"if {' or '.join(refusals)}: return",
        *(f"p{at} = t{at}.data_ptr()" for at in given),
        f"if {' or '.join(f'p{at} & 15 != {pointers[at] & 15}' for at in given)}: return",
    ]
    if spans := decision.call.spans:
        lines += _overlaps(spans, tensors, name)
    if type(decision.run) is Launcher:
        lines += _launches(decision.run, len(tensors), name)
    else:
        addresses = (f"p{at}" if at in given else "0" for at in range(len(tensors)))
        lines.append(f"made = {name(decision.run)}(tensors, [{', '.join(addresses)}])")
    if states := [f"t{at}," for at in dispatcher.signature.stateful() if at in given]:
        lines.append(f"{name(increment_versions)}(({' '.join(states)}))")
    return _maker(len(constants), (*lines, "return made"))(*constants)


def _overlaps(spans: Spans, tensors: Tensors, name: Name) -> Iterator[str]:
    """Lines that send a call with an overlapping state to the slow path, which raises.

    A cache has a hundred pairs to compare, so addresses that have passed are kept.
    """
    states, others = spans[0], dict(spans[1])
    passed = name(set())
    yield f"if (addresses := ({''.join(f'p{it},' for it in others)})) not in {passed}:"
    for state, length in states:
        del others[state]
        for other, span in others.items():
            layouts = layout_of(tensors[state]), layout_of(tensors[other])
            shares = functools.lru_cache(functools.partial(overlap, *layouts))
            distance = f"p{other} - p{state}"
            near = f"{name(-span)} < {distance} < {name(length)}"
            yield f" if {near} and {name(shares)}({distance}): return"
    yield f" if len({passed}) >= {MOST_ADDRESSES}: {passed}.clear()"
    yield f" {passed}.add(addresses)"


def _launches(it: Launcher, count: int, name: Name) -> Iterator[str]:
    """Lines that allocate and launch, given the addresses of `count` tensors."""
    device = name(it.index)
    yield f"if {name(current_device)}() != {device}: return"
    yield f"if {name(profiled)}(): return"
    made = []
    for operand, layout in enumerate(it.layouts, count):
        made.append(f"t{operand}" if layout else "None")
        if layout:
            yield f"t{operand} = {name(empty_on_gpu)}(*{name(layout)})"
            yield f"p{operand} = t{operand}.data_ptr()"
        else:
            yield f"p{operand} = 0"  # a workspace may hold only empty scratch
    yield f"stream = {name(current_stream)}({device})"
    for step, (run, _, template, addresses) in enumerate(it.steps):
        known = {STREAM: "stream"}
        for position, operand, offset in addresses:
            known[position] = (
                f"p{operand} + {name(offset)}" if offset else f"p{operand}"
            )
        args = (known.get(at) or name(arg) for at, arg in enumerate(template))
        yield f"held{step} = {name(run)}({', '.join(args)})"
    yield f"made = [{', '.join(made[:-1])}]"  # the last is the workspace


@functools.lru_cache(MOST_KEYS)
def _maker(constants: int, lines: tuple[str, ...]) -> Callable[..., Repeat]:
    """The text holds only small integers and our own names, so all lengths share it."""
    names, scope = ", ".join(f"c{it}" for it in range(constants)), dict[str, Any]()
    body = "\n  ".join(lines)
    exec(f"def make({names}):\n def repeat(tensors):\n  {body}\n return repeat", scope)
    return scope["make"]
