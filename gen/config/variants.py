"""A variant: a family with some facts fixed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kernfit.family.loading import Source
from kernfit.spec import Input, Tensor, Value
from kernfit.specialize.linking.declared import known_values as known_values
from kernfit.specialize.linking.declared import parsed as parsed
from kernfit.specialize.nodes import value_of
from kernfit.specialize.scope import Scope
from kernfit.templates._shared.assumptions import (
    Assumption,
    AtMost,
    Loose,
    MultipleOf,
    Product,
)

GENERIC = "generic"
Assumptions = Mapping[str, Assumption]
Index = dict[tuple[object, ...], list["Variant"]]


@dataclass(frozen=True)
class Variant:
    """`rank` counts the assumptions, with those that hold trivially and are left out.

    `knobs` are the ones that the config sets. `entry` says where it was requested, and
    `samples` are the values of open axes to tune it on. `title` is the entry's own name, if
    it has one. `words` spell the assumptions and knobs, and so does `key`, in one word:
    tuning records go by that, whatever the variant is called. If its entry `has_both_widths`
    of offsets, the kernels take the width as an argument, and so serve two variants.
    """

    source: Source
    name: str
    assumptions: Assumptions = field(default_factory=dict)
    rank: int = 0
    knobs: Mapping[str, Value] = field(default_factory=dict)
    dispatched: bool = True
    entry: str = ""
    samples: Sequence[Mapping[str, Value]] = ()
    title: str = ""
    words: Sequence[str] = ()
    key: str = ""
    has_both_widths: bool = False

    @property
    def generic(self) -> bool:
        return self.name == GENERIC

    @property
    def label(self) -> str:
        return f"{self.source.name}/{self.name}"


def may_be_given(tensor: Tensor, scope: Scope) -> bool:
    return bool(value_of(scope.bound.get(tensor.when or "")))


def implies(narrow: Assumptions, wide: Assumptions) -> bool:
    """Whether every call that satisfies `narrow` satisfies `wide`."""
    return all(
        _implies(narrow[fact], it, narrow) if fact in narrow else _moot(fact, narrow)
        for fact, it in wide.items()
    )


def _moot(fact: str, assumptions: Assumptions) -> bool:
    """Whether this is the stride of a dimension of size 1, which no guard looks at."""
    return assumptions.get(fact.partition("_stride_")[2]) == 1


def _implies(have: Assumption, want: Assumption, others: Assumptions) -> bool:
    if isinstance(want, Product):
        n, dynamic = want.n, []
        for size in want.sizes:
            if isinstance(fixed := others.get(size), int):
                n *= fixed
            else:
                dynamic.append(size)
        return have == (Product(n, tuple(dynamic)) if dynamic else n)
    if isinstance(want, MultipleOf | AtMost) and isinstance(have, int):
        return want.holds(have, {})
    if isinstance(want, MultipleOf):
        return isinstance(have, MultipleOf | Product) and have.n % want.n == 0
    if isinstance(want, AtMost):
        return isinstance(have, AtMost) and have.n <= want.n
    return have == want


def dispatch_order(variants: Sequence[Variant]) -> list[Variant]:
    """Most assumptions first, then the config's order; the generic one comes last."""
    return sorted(variants, key=lambda it: (it.generic, -it.rank))


def shadowed(variants: Sequence[Variant]) -> Iterator[tuple[Variant, Variant]]:
    """Each variant that can never win, with one that always beats it."""
    # Indexed by exact values, so that long lists take linear time.
    earlier: dict[tuple[str, ...], Index] = {}
    for variant in dispatch_order(variants):
        if variant.generic or not variant.dispatched:
            continue
        mine = variant.assumptions
        rivals = (it for group in earlier.items() for it in _rivals(mine, *group))
        if winner := next((it for it in rivals if implies(mine, it.assumptions)), None):
            yield variant, winner
            continue
        exact = {k: it for k, it in mine.items() if not isinstance(it, Loose)}
        index = earlier.setdefault(tuple(exact), {})
        index.setdefault(tuple(exact.values()), []).append(variant)


def _rivals(mine: Assumptions, facts: Sequence[str], index: Index) -> list[Variant]:
    """Of variants indexed by their values of `facts`, those that may agree with mine."""
    moot = {it.partition("_stride_")[2] for it in facts if _moot(it, mine)}
    if moot and moot.isdisjoint(facts):
        return [it for group in index.values() for it in group]
    return index.get(tuple(mine.get(it, ...) for it in facts), [])


def overflows(variant: Variant) -> bool:
    """Whether it assumes 32-bit offsets, and sizes and strides that exceed them."""
    fixed = {k: it for k, it in variant.assumptions.items() if isinstance(it, int)}
    return "index_bits" in fixed and any(
        sum(
            (fixed.get(dim, 1) - 1) * fixed.get(f"{tensor.name}_stride_{dim}", 0)
            for dim in tensor.dims
        )
        >= 2**31
        for tensor in variant.source.spec.all(Input)
        if tensor.when is None
    )


def narrow_twin(variant: Variant, others: Iterable[Variant]) -> Variant | None:
    """The variant of the same entry that differs only in having 32-bit offsets."""
    narrow = {**variant.assumptions, "index_bits": 32}
    for it in others:
        if it is not variant and (it.entry, it.assumptions) == (variant.entry, narrow):
            return it if it.knobs == variant.knobs else None
    return None
