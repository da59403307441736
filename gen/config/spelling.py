"""Reads values as people type them. Only numbers and declared names come out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from kernfit.errors import UserError, quoted, suggest
from kernfit.spec import DYNAMIC, Value
from kernfit.templates._shared.assumptions import AtMost, MultipleOf

T = TypeVar("T")

LARGEST = 2**62
SHORT_DTYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "complex64": "c64",
    "int32": "i32",
    "int64": "i64",
}
SYNONYMS: dict[str, Value] = {
    **{short: full for full, short in SHORT_DTYPES.items()},
    **{"f32": "float32", "float": "float32", "f16": "float16", "half": "float16"},
    **{"cfloat": "complex64", "int": "int32", "long": "int64"},
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    "none": None,
}


def word(text: object) -> str:
    """Case, outer spaces and the kind of separator make no difference."""
    return re.sub(r"[\s_-]+", "_", str(text).strip().lower())


def is_dynamic(value: object) -> bool:
    return isinstance(value, str) and word(value) in (DYNAMIC, "any")


def whole(value: object) -> int | None:
    """128, "128" and 128.0 are all 128."""
    if isinstance(value, str) and re.fullmatch(
        r"[+-]?[0-9][0-9_]{0,30}(\.0+)?", value.strip()
    ):
        return int(value.strip().replace("_", "").partition(".")[0])
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return None


def lookup(key: object, table: Mapping[str, T], what: str) -> T:
    if isinstance(key, str):
        if key in table:
            return table[key]
        for name, value in table.items():
            if word(name) == word(key):
                return value
    raise UserError(f"unknown {what} {quoted(key)}; {suggest(key, table)}")


def named(key: object, names: Iterable[str], what: str) -> str:
    return lookup(key, {it: it for it in names}, what)


def spelled(value: object) -> str:
    """A value as a config would have it."""
    text = str(value)
    return text.lower() if value is None or isinstance(value, bool) else text


def choice(value: object, choices: Sequence[Value], also: Sequence[str] = ()) -> Value:
    text = word(value).removeprefix("torch.").removeprefix("tl.")
    number = whole(value)
    for it in choices:
        if isinstance(it, bool):
            found = SYNONYMS.get(text, ...) is it or number == int(it)
        elif isinstance(it, int):
            found = number == it
        else:
            found = it == SYNONYMS.get(text, text) or (bool(it) and word(it) == text)
        if found:
            return it
    valid = [SHORT_DTYPES.get(str(it), spelled(it)) for it in choices]
    if all(type(it) is int for it in choices):
        valid.sort(key=int)
    elif len(text) > 5:
        valid = list(map(spelled, choices))
    raise UserError(f"{quoted(value)} is not valid; {suggest(text, [*valid, *also])}")


def bounded(number: int, least: int) -> int:
    if not least <= number <= LARGEST:
        raise UserError(f"{quoted(number)} is out of range; expected {least} to 2^62")
    return number


def limit(value: object) -> MultipleOf | AtMost | None:
    """What "a multiple of n" or "at most n" says, if the value is one of them."""
    match = re.fullmatch(r"(?:a_)?(multiples?_of|at_most)_([0-9]{1,20})", word(value))
    if not match:
        return None
    n = bounded(int(match[2]), 1)
    return AtMost(n) if match[1] == "at_most" else MultipleOf(n)
