"""Turns one `[[family]]` table into variants."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kernfit.config.naming import checked_title, titled
from kernfit.config.request import Key, Request
from kernfit.config.spelling import bounded, choice, lookup, named, whole
from kernfit.config.variants import Variant
from kernfit.errors import UserError, at, quoted
from kernfit.family.loading import Source
from kernfit.spec import Input, Knob, Value

SWITCHES = ("index_bits", "dispatch", "backward", "sample", "name")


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
        self.title = ""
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
            elif dotted == "name" and dotted not in self.source.spec.axes:
                with at(dotted):
                    self.title = checked_title(value)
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

    def variants(self) -> list[Variant]:
        variants = list(self._unnamed())
        if len({"index_bits" in it.assumptions for it in variants}) > 1:
            variants = [replace(it, has_both_widths=True) for it in variants]
        if not self.title:
            return variants
        passes = dict.fromkeys(it.source for it in variants)
        alike = ([it for it in variants if it.source is source] for source in passes)
        return [it for each in alike for it in titled(self.title, each)]

    def _unnamed(self) -> Iterator[Variant]:
        for values in itertools.product(*self.options.values()):
            with at(self.place):
                settings = dict(zip(self.options, values, strict=True))
                variants = Request(self.source, settings).variants(self.place)
            yield from (replace(it, samples=self.samples) for it in variants)
