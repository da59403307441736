"""Bounds a call's scratch memory, by running it in slabs that share one workspace."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ..arithmetic import cdiv, itemsize, next_power_of_2
from ..assumptions import Assumption, Facts, MultipleOf, Product
from ..launch.plan import Buffer, Plan
from ..signature import Signature

ALLOWANCE = 256_000_000  # bytes, or a quarter of the inputs and results if that is more


def in_slabs(
    plan_for: Callable[[Facts], Plan],
    facts: Facts,
    size: str | None,
    assumptions: Mapping[str, Assumption],
) -> Plan:
    """The plan of a call, cut along `size` if its scratch is over the allowance."""
    whole = plan_for(facts)
    if whole.workspace <= ALLOWANCE or not size or not _is_open(size, assumptions):
        return whole
    total, steps = facts[size], _steps(whole.signature, facts, size)

    def slab(count: int) -> Plan:
        return plan_for(_resized(whole.signature, facts, size, count))

    # Every slab keeps the alignment and the multiple that the variant counts on.
    limit = assumptions.get(size)
    grain = math.lcm(
        limit.n if isinstance(limit, MultipleOf) else 1,
        *(16 // math.gcd(16, it) for it in steps),
    )
    allowed = max(ALLOWANCE, _footprint(whole, facts) // 4)
    count, workspace = total, whole.workspace
    while workspace > allowed and count > grain:
        half = next_power_of_2(cdiv(count, grain)) // 2 * grain
        smaller = slab(half).workspace
        if smaller > workspace * (1 + half / count) / 2:
            break  # most of this scratch does not shrink with the slab
        count, workspace = half, smaller

    whole.launches, whole.workspace = [], 0
    for start in range(0, total, count):
        part = slab(min(count, total - start))
        whole.workspace = max(whole.workspace, part.workspace)
        whole.launches += [
            replace(it, args=tuple(_moved(arg, start, steps) for arg in it.args))
            for it in part.launches
        ]
    whole.slabs = cdiv(total, count)
    return whole


def _resized(signature: Signature, facts: Facts, size: str, count: int) -> Facts:
    values = SimpleNamespace(**signature.placeholders() | dict(facts) | {size: count})
    for name, formula in signature.derived.items():
        setattr(values, name, formula(values))
    return vars(values)


def _is_open(size: str, assumptions: Mapping[str, Assumption]) -> bool:
    """Whether the kernels take the size as an argument, and no stride is made from it."""
    return not isinstance(assumptions.get(size), int) and not any(
        isinstance(it, Product) and size in it.sizes for it in assumptions.values()
    )


def _steps(signature: Signature, facts: Facts, size: str) -> list[int]:
    """For each operand, the bytes from one index of `size` to the next."""
    # A derived size may be this one under another name.
    larger = _resized(signature, facts, size, facts[size] + 1)
    alike = [
        it
        for it in larger
        if (facts.get(it), larger[it]) == (facts[size], larger[size])
    ]
    steps = []
    for operand in (*signature.inputs, *signature.given, *signature.outputs):
        name, dims, dtype, when, _ = operand
        dim = next((it for it in dims if it in alike), None)
        if dim is None or when and not facts[when]:
            steps.append(0)
            continue
        if operand in signature.outputs:
            stride = math.prod(facts[it] for it in dims[1:])
        else:
            stride = facts.get(f"{name}_stride_{dim}", 0)
        steps.append(stride * itemsize(facts.get(dtype, dtype)))
    return [*steps, 0]  # the workspace


def _footprint(plan: Plan, facts: Facts) -> int:
    """The bytes of the inputs and the results. A broadcast dimension adds none."""
    total = sum(math.prod(it.shape) * it.dtype.itemsize for it in plan.results if it)
    for name, dims, dtype, when, _ in plan.signature.inputs:
        if not when or facts[when]:
            held = [facts[it] for it in dims if facts.get(f"{name}_stride_{it}")]
            total += math.prod(held) * itemsize(facts.get(dtype, dtype))
    return total


def _moved(arg: Any, start: int, steps: list[int]) -> Any:
    if not isinstance(arg, Buffer):
        return arg
    return replace(arg, offset=arg.offset + start * steps[arg.operand])
