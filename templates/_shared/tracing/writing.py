"""Turns a trace into a function that does only its arithmetic."""

import dataclasses
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .integers import Trace, Traced, Untraceable

Program = Callable[[Sequence[int]], Any]
_VARIABLE = re.compile(r"\bt\d+")


def written(
    trace: Trace, traced: Any, plain: Any, granted: Collection[str]
) -> tuple[Program, list[str]]:
    """A function of the traced numbers, and the conditions that it tests, in order.

    It returns the index of the first that fails, or else what the traced code would.
    That code gave `traced`, and `plain` for the same numbers as integers. The caller
    knows that the conditions in `granted` hold.
    """
    writer = _Writer(trace)
    result = writer.text(traced, plain) or writer.constant(plain)
    conditions = [it for it in trace.conditions if it not in granted]
    for index, condition in enumerate(conditions):
        writer.add(f"if not ({condition}): return {index}")
    for statement in (*writer.building, f"return {result}"):
        writer.add(statement)
    # The text holds integers and our own names. All other values come as constants.
    exec("\n ".join(["def program(numbers):", *writer.lines]), writer.constants)
    return writer.constants["program"], conditions


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.unwritten = trace, trace.steps
        self.constants: dict[str, Any] = {"new": object.__new__, "ChainMap": ChainMap}
        self.lines: list[str] = []
        self.building: list[str] = []

    def add(self, statement: str) -> None:
        """After the steps that it needs. Those that nothing needs are never written."""
        for name in _VARIABLE.findall(statement):
            if expression := self.unwritten.pop(name, None):
                self.add(f"{name} = {expression}")
        self.lines.append(statement)

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def text(self, traced: Any, plain: Any) -> str | None:
        """An expression for a value, or None if it is always `plain`."""
        if traced is plain:
            return None
        if type(traced) is Traced and type(plain) is int and traced.value == plain:
            return self.trace.spelled(traced)[1]
        if type(traced) is type(plain):
            if isinstance(plain, list | tuple) and len(traced) == len(plain):
                return self._sequence(traced, plain)
            if type(plain) is dict and list(traced) == list(plain):
                return self._mapping(traced, plain)
            if dataclasses.is_dataclass(plain):
                return self._instance(traced, plain)
            if traced == plain:  # which makes conditions of any integers inside
                return None
        raise Untraceable("the code does not treat a traced integer as a plain one")

    def _sequence(self, traced: Any, plain: Any) -> str | None:
        texts = list(map(self.text, traced, plain))
        if not any(texts):
            return None
        parts = []
        pairs = zip(texts, plain, strict=True)
        for text, run in itertools.groupby(pairs, lambda it: it[0]):
            same = [it[1] for it in run]
            if text or len(same) < 4:
                parts += [text or self.constant(it) for it in same]
            else:
                parts.append(f"*{self.constant(same)}")
        items = ", ".join(parts)
        if type(plain) is list:
            return f"[{items}]"
        if type(plain) is tuple:
            return f"({items},)"
        return f"{self.constant(plain._make)}([{items}])"

    def _mapping(self, traced: dict[Any, Any], plain: dict[Any, Any]) -> str | None:
        changes = [
            f"{self.constant(key)}: {text}"
            for key, value in plain.items()
            if (text := self.text(traced[key], value))
        ]
        if not changes:
            return None
        # A copy of a call's facts would fill a page, which takes longer than all the rest.
        return f"ChainMap({{{', '.join(changes)}}}, {self.constant(plain)})"

    def _instance(self, traced: Any, plain: Any) -> str | None:
        fields = [it.name for it in dataclasses.fields(plain)]
        texts = [self.text(getattr(traced, it), getattr(plain, it)) for it in fields]
        if not any(texts):
            return None
        name = f"o{len(self.building)}"
        self.building.append(f"{name} = new({self.constant(type(plain))})")
        for field, text in zip(fields, texts, strict=True):
            value = text or self.constant(getattr(plain, field))
            self.building.append(f"{name}.{field} = {value}")
        return name
