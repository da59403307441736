"""Turns one `[[family]]` table into variants."""

import contextlib
import hashlib
import itertools
import keyword
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernfit import layouts
from kernfit.errors import UserError, quoted, suggest
from kernfit.families import Source
from kernfit.spec import DYNAMIC, Axis, Dtype, Flag, Input, Knob, Rule, Size, Value
from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import integer, value_of
from kernfit.spelling import (
    SHORT_DTYPES,
    bounded,
    choice,
    is_dynamic,
    limit,
    lookup,
    named,
    spelled,
    whole,
    word,
)
from kernfit.templates._shared.assumptions import Assumption, AtMost, MultipleOf
from kernfit.variants import GENERIC, Variant, known_values, may_be_given, parsed

Key = tuple[str, ...]
SWITCHES = ("index_bits", "dispatch", "backward", "sample")
LONGEST_NAME = 72


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a problem is."""
    try:
        yield
    except UserError as problem:
        raise UserError(f"{place}: {problem}") from None


class Entry:
    """A table whose keys are checked. A list as a value multiplies out."""

    def __init__(self, source: Source, table: Mapping[str, Any], place: str) -> None:
        self.source, self.place = source, place
        self.options: dict[Key, list[Any]] = {}
        family = source.spec
        inputs = {it.name: it for it in family.all(Input)}
        tree: dict[str, Any] = {
            **dict.fromkeys([*family.axes, *SWITCHES]),
            "layout": dict.fromkeys(inputs),
            "align": dict.fromkeys(inputs),
            "strides": {name: dict.fromkeys(it.dims) for name, it in inputs.items()},
            "knobs": {it.name: None for it in family.all(Knob) if it.choices},
        }
        if source.backward:
            tree["backward_knobs"] = {
                it.name: None for it in source.backward.spec.all(Knob) if it.choices
            }
        self.samples: list[dict[str, Value]] = []
        with at(place):
            self._read(table, tree, ())
            keys = {key[0] for key in self.options}
            if "backward_knobs" in keys and "backward" not in keys:
                raise UserError("backward_knobs needs backward = true")

    def _read_samples(self, value: Any) -> None:
        for table in value if isinstance(value, list) else [value]:
            if not isinstance(table, Mapping):
                raise UserError(
                    f"{quoted(table)} is not valid; expected a table of sizes"
                )
            sample: dict[str, Value] = {}
            for key, it in table.items():
                axis = lookup(key, self.source.spec.axes, "axis")
                if not axis.choices and whole(it) is None:
                    raise UserError(
                        f"{axis.name} is {quoted(it)}; expected a whole number"
                    )
                sample[axis.name] = (
                    choice(it, axis.choices)
                    if axis.choices
                    else bounded(whole(it) or 0, 1)
                )
            self.samples.append(sample)

    def _read(
        self, table: Mapping[str, Any], tree: Mapping[str, Any], path: Key
    ) -> None:
        what = f"key of {'.'.join(path)}:" if path else "key"
        for written, value in table.items():
            key = (*path, named(written, tree, what))
            dotted, branch = ".".join(key), tree[key[-1]]
            if dotted == "sample":
                with at(dotted):
                    self._read_samples(value)
            elif isinstance(value, Mapping) and branch is not None:
                self._read(value, branch, key)
            elif branch is not None and dotted not in ("layout", "align"):
                example = f"{dotted}.{next(iter(branch), 'name')}"
                raise UserError(f"{dotted} is a table; set its keys, such as {example}")
            elif key in self.options:
                raise UserError(f"{dotted} is set twice")
            else:
                values = value if isinstance(value, list) else [value]
                if not values or any(isinstance(it, list | Mapping) for it in values):
                    raise UserError(
                        f"{dotted} is {quoted(value)}; expected a value or a list of values"
                    )
                self.options[key] = values

    @property
    def count(self) -> int:
        return math.prod(map(len, self.options.values()))

    def variants(self) -> Iterator[Variant]:
        for values in itertools.product(*self.options.values()):
            with at(self.place):
                settings = dict(zip(self.options, values, strict=True))
                variants = _Request(self.source, settings).variants(self.place)
            yield from (replace(it, samples=self.samples) for it in variants)


class _Request:
    """One value for each key of an entry."""

    def __init__(self, source: Source, settings: Mapping[Key, Any]) -> None:
        self.source, self.family, self.settings = source, source.spec, settings
        self.assumptions: dict[str, Assumption] = {}
        self.words: list[str] = []
        self.rank = 0

    def variants(self, place: str) -> list[Variant]:
        """The forward variant, and if asked for, the backward one for the same calls."""
        for axis in self.family.axes.values():
            with at(axis.name):
                self._assume_axis(axis)
        scope = known_values(self.family, self.assumptions)
        for rule in self.family.all(Rule):
            if not value_of(fold(parsed(rule.expression), scope)):
                axes = {
                    it: self.assumptions.get(it, DYNAMIC) for it in self.family.axes
                }
                raise UserError(f"no call can match: {rule.message.format_map(axes)}")
        self.rank = len(self.assumptions)
        inputs = self.family.all(Input)
        given = [it for it in inputs if may_be_given(it, scope)]
        for unused in _axes_of(inputs) - _axes_of(given):
            self.assumptions.pop(unused, None)
        for axis in self.family.axes.values():
            if axis.name in _axes_of(given) or axis.name not in _axes_of(inputs):
                self._spell_axis(axis)

        sizes = {
            k: n for k, it in scope.bound.items() if (n := integer(it)) is not None
        }
        usual = _Request(
            self.source,
            {k: v for k, v in self.settings.items() if len(k) == 1 or k[0] == "layout"},
        )
        memory = self._memory(given, sizes)
        self._spell_memory(given, memory != usual._memory(given, sizes) and memory)
        self.assumptions |= memory
        self.rank += len(memory) + sum(
            (
                1 + len(it.dims)
                if it not in given
                else [sizes.get(d) for d in it.dims].count(1)
            )
            for it in inputs
        )
        if self._choice(("index_bits",), (32, 64)) == 32:
            self.assumptions["index_bits"] = 32
            self.rank += 1
        else:
            self.words.append("index64")

        dispatched = bool(self._choice(("dispatch",), (True, False)))
        passes = {"knobs": self.source}
        if self._choice(("backward",), (False, True)):
            if not self.source.backward:
                raise UserError(f"backward: {self.source.name} declares no gradients")
            passes["backward_knobs"] = self.source.backward
        variants = []
        for key, source in passes.items():
            knobs = {
                it.name: self._choice((key, it.name), it.choices)
                for it in source.spec.all(Knob)
                if (key, it.name) in self.settings
            }
            name = _name([*self.words, *(_spell(*it, True) for it in knobs.items())])
            variants.append(
                Variant(
                    source, name, self.assumptions, self.rank, knobs, dispatched, place
                )
            )
        return variants

    def _choice(self, key: Key, choices: tuple[Value, ...]) -> Value:
        with at(".".join(key)):
            return (
                choice(self.settings[key], choices)
                if key in self.settings
                else choices[0]
            )

    def _assume_axis(self, axis: Axis) -> None:
        value = self.settings.get((axis.name,), axis.default)
        if isinstance(axis, Dtype) and (axis.name,) not in self.settings:
            value = (
                self.assumptions.get(value, DYNAMIC)
                if value in self.family.axes
                else value
            )
        if is_dynamic(value):
            return
        if axis.choices:
            self.assumptions[axis.name] = choice(value, axis.choices, [DYNAMIC])
            return
        assert isinstance(axis, Size)
        size = limit(value) or whole(value)
        if size is None:
            valid = [DYNAMIC, "multiple of 16", "at most 16"]
            raise UserError(
                f"{quoted(value)} is not a whole number; {suggest(value, valid)}"
            )
        least = bounded(size, 1) if isinstance(size, int) else size.n
        if axis.maximum and least > axis.maximum and not isinstance(size, AtMost):
            raise UserError(
                f"{quoted(value)} is too large; expected at most {axis.maximum}"
            )
        self.assumptions[axis.name] = size

    def _memory(
        self, given: list[Input], sizes: Mapping[str, int]
    ) -> dict[str, Assumption]:
        """The assumptions about strides and alignment."""
        found: dict[str, Assumption] = {}
        for tensor in self.family.all(Input):
            overrides = {
                k[2]: v
                for k, v in self.settings.items()
                if k[:2] == ("strides", tensor.name)
            }
            layout = self._layout(tensor)
            with at(f"strides.{tensor.name}"):
                strides = layouts.strides_of(
                    self.family, tensor, layout, overrides, sizes
                )
            aligned = self._aligned(tensor)
            if tensor in given:
                for dim, stride in strides.items():
                    if stride is not None and sizes.get(dim) != 1:
                        found[f"{tensor.name}_stride_{dim}"] = stride
                if aligned:
                    found[f"{tensor.name}_aligned"] = True
        return found

    def _layout(self, tensor: Input) -> str:
        """A layout for all tensors applies to those that have one of that name."""
        own = layouts.layout_names(tensor)
        key = (
            ("layout", tensor.name)
            if ("layout", tensor.name) in self.settings
            else ("layout",)
        )
        inputs = [tensor] if len(key) == 2 else self.family.all(Input)
        value = self.settings.get(key, layouts.CONTIGUOUS)
        with at(".".join(key)):
            valid = {it: it for each in inputs for it in layouts.layout_names(each)}
            layout = DYNAMIC if is_dynamic(value) else lookup(value, valid, "layout")
        return layout if layout in own else layouts.CONTIGUOUS

    def _aligned(self, tensor: Input) -> bool:
        for key in (("align", tensor.name), ("align",)):
            if key in self.settings:
                with at(".".join(key)):
                    value = self.settings[key]
                    return not is_dynamic(value) and bool(choice(value, [16], ["any"]))
        return tensor.aligned

    def _spell_axis(self, axis: Axis) -> None:
        value = self.assumptions.get(axis.name, DYNAMIC)
        default: object = axis.default
        if isinstance(axis, Dtype) and axis.default in self.family.axes:
            default = self.assumptions.get(axis.default, DYNAMIC)
        if value == default:
            return
        if value == DYNAMIC:
            self.words.append(f"any_{axis.name}")
        elif isinstance(axis, Dtype):
            prefix = "" if axis.default == DYNAMIC else axis.name.removesuffix("dtype")
            self.words.append(
                f"{prefix.rstrip('_')}_{SHORT_DTYPES[str(value)]}".lstrip("_")
            )
        else:
            self.words.append(_spell(axis.name, value, not isinstance(axis, Flag)))

    def _spell_memory(self, inputs: list[Input], unusual: object) -> None:
        """Words for the layouts, and a digest of what words would not tell apart."""
        chosen = {it.name: self._layout(it) for it in inputs}
        for layout in dict.fromkeys(chosen.values()):
            able = [it.name for it in inputs if layout in layouts.layout_names(it)]
            users = [it for it in able if chosen[it] == layout]
            if layout != layouts.CONTIGUOUS:
                self.words += [layout] if users == able else [*users, layout]
        if ("align",) in self.settings:
            if any(self._aligned(it) != it.aligned for it in inputs):
                self.words.append(
                    "unaligned" if is_dynamic(self.settings["align",]) else "aligned"
                )
        if unusual:
            self.words.append(_digest(unusual))


def told_apart(variants: Sequence[Variant]) -> list[Variant]:
    """Where a family's words spell two requests alike, each name gets a digest."""
    digests = [_digest((it.assumptions, it.knobs)) for it in variants]
    meanings = Counter(
        name for name, _ in set(zip((it.name for it in variants), digests, strict=True))
    )
    return [
        replace(it, name=f"{it.name}_{digest}") if meanings[it.name] > 1 else it
        for it, digest in zip(variants, digests, strict=True)
    ]


def _name(words: list[str]) -> str:
    name = word("_".join(words))
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME - 9].rstrip('_')}_{_digest(name)}"
    taken = name in (GENERIC, "table", "op", "nn") or keyword.iskeyword(name)
    return f"with_{name or 'defaults'}" if taken or not name.isidentifier() else name


def _axes_of(tensors: list[Input]) -> set[str]:
    return {name for it in tensors for name in (*it.dims, it.dtype)}


def _spell(name: str, value: object, label_text: bool) -> str:
    if isinstance(value, bool):
        return name if value else f"no_{name}"
    if isinstance(value, MultipleOf | AtMost):
        return f"{name}_{'x' if isinstance(value, MultipleOf) else 'max'}{value.n}"
    if isinstance(value, str):
        return f"{name}_{value}" if label_text else value
    return f"{name}{'_' * name[-1].isdigit()}{spelled(value)}"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
