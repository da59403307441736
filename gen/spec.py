"""The declarations that a `family.py` is written with.

Expressions are Python text over the family's axes, its derived values and earlier
knobs. They may use `cdiv`, `min`, `max`, `next_power_of_2`, `itemsize` and the dtype
names. What a variant fixes is evaluated when it is generated, the rest at each new
kind of call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kernfit.templates._shared.arithmetic import bit_length as bit_length
from kernfit.templates._shared.arithmetic import cdiv as cdiv
from kernfit.templates._shared.arithmetic import itemsize as itemsize
from kernfit.templates._shared.arithmetic import next_power_of_2 as next_power_of_2

Value = bool | int | str | None
T = TypeVar("T")

FLOATS = ("float32", "float16", "bfloat16")
DYNAMIC = "dynamic"


def known(condition: object) -> bool:
    """In a heuristic, whether the variant proves it. A plain call has no variant."""
    return False


def ceiling(size: int) -> int:
    """In a heuristic, the most that the variant lets a size be, or else the size."""
    return size


@dataclass(frozen=True)
class Size:
    """An axis that is a tensor's extent.

    `default` is what an entry that does not name it gets. `samples` are the values
    that checks use while it is dynamic, and `typical` is the one that timing uses.
    `varies` marks a batch or a length, which `capture` never fixes. Samples and the
    typical value are brought within `choices` and `maximum`. `reaches` are costly
    samples, which checks use only where they reach other code.
    """

    name: str
    doc: str
    default: int | str = DYNAMIC
    samples: tuple[int, ...] = (5, 70)
    typical: int = 1024
    varies: bool = False
    choices: tuple[int, ...] = ()
    maximum: int | None = None
    reaches: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        samples = tuple(dict.fromkeys(map(self._allowed, self.samples)))
        object.__setattr__(self, "samples", samples)
        object.__setattr__(self, "typical", self._allowed(self.typical))

    def _allowed(self, size: int) -> int:
        size = min(size, self.maximum or size)
        return min(self.choices, key=lambda it: abs(it - size), default=size)


@dataclass(frozen=True)
class Dtype:
    """An axis that is an element type. `default` may name another dtype axis."""

    name: str
    doc: str
    choices: tuple[str, ...] = FLOATS
    default: str = DYNAMIC


@dataclass(frozen=True)
class Flag:
    """An axis with a few values, of which the first is the default.

    An entry that changes its `partner`, and not it, gives it the same value.
    """

    name: str
    doc: str
    choices: tuple[Value, ...] = (False, True)
    partner: str = ""

    @property
    def default(self) -> Value:
        return self.choices[0]


@dataclass(frozen=True)
class Scalar:
    """A float argument. No variant fixes it."""

    name: str
    default: float


@dataclass(frozen=True)
class Derived:
    """A dtype or flag that follows from the axes: a `tl.constexpr` where it is open."""

    name: str
    expression: str


@dataclass(frozen=True)
class DerivedSize(Derived):
    """A size that follows from the axes."""


@dataclass(frozen=True)
class Switch:
    """A flag that the runtime sets at each call, and that no variant fixes.

    A family may declare `saving`, which is true when gradients will be asked for,
    and so never in a call that has a `State`.
    """

    name: str


@dataclass(frozen=True)
class Rule:
    """An expression that every valid call satisfies, and what to say otherwise.

    `{axis}` in the message stands for that axis's value. Other braces are text.
    """

    expression: str
    message: str


@dataclass(frozen=True)
class Tensor:
    """`shape` names a size for each dimension. `when` names the flag it needs."""

    name: str
    shape: str
    dtype: str = "dtype"
    when: str | None = None

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.shape.split())


@dataclass(frozen=True)
class Input(Tensor):
    """A tensor that kernels read, with any strides.

    `layouts` names orders of its dimensions in memory, outermost first; one that is
    left out is broadcast. `aligned` is whether entries assume 16 bytes by default.
    `label` is what errors call it, if callers know it by another name.
    """

    layouts: Mapping[str, str] = field(default_factory=dict)
    aligned: bool = True
    label: str | None = None


@dataclass(frozen=True)
class Indices(Input):
    """Integers in one dimension, which count along the size `into`."""

    into: str = field(kw_only=True)


@dataclass(frozen=True)
class Offsets(Indices):
    """Where runs start and end along a size: they never decrease, nor exceed it."""


@dataclass(frozen=True)
class Slots(Indices):
    """Rows along a size. One outside it is padding, which kernels must test for.

    Those that choose rows of a `State` are distinct.
    """


@dataclass(frozen=True)
class State(Input):
    """A tensor that kernels read and change in place, with any strides.

    A call that has one has no gradients.
    """


@dataclass(frozen=True)
class Output(Tensor):
    """A contiguous tensor that kernels write whole.

    One that is not `public` is there only for the gradients.
    """

    public: bool = True


@dataclass(frozen=True)
class Given(Tensor):
    """A tensor that the gradients' kernels read: contiguous, unless it is `strided`."""

    strided: bool = False


@dataclass(frozen=True)
class Knob:
    """A choice that changes only speed.

    `heuristic` is an expression, which may also use `processors`, `shared_memory`,
    `cuda_capability`, `gluon_capability` and `generic`, or a plain function with such
    names as its parameters.
    Without `choices` the knob cannot be set or tuned: it is a step of the heuristics.
    """

    name: str
    heuristic: str | Callable[..., object]
    choices: tuple[Value, ...] = ()


Axis = Size | Dtype | Flag
Declaration = Axis | Scalar | Switch | Derived | Rule | Tensor | Knob


@dataclass(frozen=True)
class Family:
    """One operation.

    `tolerance` maps a result's dtype to its relative error. `relaxed` maps conditions
    under which a caller gives up that promise to the error allowed then. `peripheral`
    names axes that decide little: checks try each of their values, but not in pairs.
    Each of `independent` names sizes along which a call can be cut into separate calls,
    all in the same proportion, as in `"H HV"`. DTensors stay sharded along those.
    The generic variants of families of one `kin` share each kernel that their templates do.
    """

    doc: str
    declarations: Sequence[Declaration]
    tolerance: Mapping[str, float]
    relaxed: Mapping[str, float] = field(default_factory=dict)
    peripheral: Sequence[str] = ()
    independent: Sequence[str] = ()
    kin: str = ""

    def all(self, kind: type[T]) -> list[T]:
        return [item for item in self.declarations if isinstance(item, kind)]

    @property
    def axes(self) -> dict[str, Axis]:
        return {item.name: item for item in self.declarations if isinstance(item, Axis)}

    def is_integer(self, tensor: Tensor) -> bool:
        dtype = self.axes.get(tensor.dtype)
        return str(dtype.choices[0] if dtype else tensor.dtype).startswith(
            ("int", "bool")
        )


@dataclass(frozen=True)
class Backward:
    """The gradients of a family, as `BACKWARD` in its `family.py`.

    Their template sees the family's axes and inputs, and besides those: `d_x` for each
    floating input `x`, to write if `needs_x`; `d_y` for each public output `y`, to read
    if `has_d_y`, which for the first always holds; and the outputs that are `saved`,
    each if the flag beside its name holds. A `d_y` that is not contiguous is copied,
    unless `y` is named in `strided` and has its declared shape for the caller too.
    `slack` multiplies the family's tolerances.
    """

    declarations: Sequence[Derived | Knob] = ()
    saved: Mapping[str, str | None] = field(default_factory=dict)
    strided: Sequence[str] = ()
    slack: float = 1
