"""Which variant serves a call, and why."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..assumptions import Assumption, Facts, broken, complaint, violations

NEAR_MISSES = 3


@dataclass(frozen=True)
class Variant:
    """A row of a dispatch table.

    `tuned` names the module to use on an architecture, in place of the variant's own.
    A variant that is not `dispatched` runs only when it is forced.
    """

    name: str
    assumptions: Mapping[str, Assumption]
    generic: bool = False
    dispatched: bool = True
    tuned: Mapping[str, str] = field(default_factory=dict)

    def launchers(self, package: str, architecture: str) -> list[Callable[..., None]]:
        """The launch functions to try on a GPU, best first."""
        modules = [self.tuned.get(architecture, self.name), self.name]
        return [
            importlib.import_module(f"{package}.{module}").launch
            for module in dict.fromkeys(modules)
        ]


def matching(variants: Sequence[Variant], facts: Facts) -> Iterator[Variant]:
    """The variants whose guards hold, best first. A table ends with its generic one."""
    for it in variants:
        if it.dispatched and not any(violations(it.assumptions, facts)):
            yield it


def candidates(variants: Sequence[Variant], facts: Facts) -> list[Variant]:
    return list(matching(variants, facts))


@dataclass(frozen=True)
class Explanation:
    """The choice for one call. `misses` holds each better variant's failed guards."""

    operation: str
    variant: str
    specialized: bool
    misses: Mapping[str, Sequence[str]]

    def __str__(self) -> str:
        kind = "specialized" if self.specialized else "not specialized"
        lines = [f"{self.operation} runs on {self.variant} ({kind})"]
        nearest = sorted(self.misses.items(), key=lambda miss: len(miss[1]))
        for index, (name, reasons) in enumerate(nearest):
            if index < NEAR_MISSES or len(reasons) == 1:
                lines.append(f"  not {name}:")
                lines += [f"    {reason}" for reason in reasons]
        return "\n".join(lines)


def explanation(
    operation: str, variants: Sequence[Variant], chosen: Variant, facts: Facts
) -> Explanation:
    misses = {}
    for variant in variants:
        if variant is chosen:
            break
        if variant.dispatched:
            misses[variant.name] = [
                complaint(fact, variant.assumptions[fact], facts)
                for fact in broken(variant.assumptions, facts)
            ] or ["its guards hold, but it does not fit this GPU"]
    return Explanation(operation, chosen.name, not chosen.generic, misses)
