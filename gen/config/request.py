"""From one value for each key of an entry to assumptions, knobs and a name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernfit.config import layouts
from kernfit.config.naming import digest, module_name, record_key, word_for
from kernfit.config.spelling import (
    SHORT_DTYPES,
    bounded,
    choice,
    is_dynamic,
    limit,
    lookup,
    whole,
)
from kernfit.config.variants import Variant, known_values, may_be_given, parsed
from kernfit.errors import UserError, at, quoted, suggest
from kernfit.family.loading import Source
from kernfit.spec import (
    DYNAMIC,
    Axis,
    Dtype,
    Flag,
    Input,
    Knob,
    Rule,
    Size,
    State,
    Value,
)
from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import integer, value_of
from kernfit.templates._shared.assumptions import Assumption, AtMost, filled

Key = tuple[str, ...]


class Request:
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
                raise UserError(f"no call can match: {filled(rule.message, axes)}")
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
        usual = Request(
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
            for state in self.family.all(State):
                if value_of(scope.bound.get(state.when or "")) is True:
                    name = state.label or state.name
                    raise UserError(f"backward: a call with {name} has no gradients")
            passes["backward_knobs"] = self.source.backward
        variants = []
        for key, source in passes.items():
            knobs = {
                it.name: self._choice((key, it.name), it.choices)
                for it in source.spec.all(Knob)
                if (key, it.name) in self.settings
            }
            words = [*self.words, *(word_for(*it, True) for it in knobs.items())]
            variant = Variant(
                source,
                module_name(words),
                self.assumptions,
                self.rank,
                knobs,
                dispatched,
                place,
            )
            variants.append(replace(variant, words=words, key=record_key(words)))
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
        if isinstance(axis, Flag) and axis.partner and value == axis.default:
            value = self.settings.get((axis.partner,), value)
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
            self.words.append(word_for(axis.name, value, not isinstance(axis, Flag)))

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
            self.words.append(digest(unusual))


def _axes_of(tensors: list[Input]) -> set[str]:
    return {name for it in tensors for name in (*it.dims, it.dtype)}
