"""A variant's name, which spells its parameters and stands for its assumptions."""

import hashlib
import keyword
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kernfit.config.spelling import spelled, word
from kernfit.config.variants import GENERIC, Variant
from kernfit.templates._shared.assumptions import AtMost, MultipleOf

LONGEST_NAME = 72
NOT_IN_A_MODULE = re.compile(r"""["'\\/.:*?<>|\x00-\x1f]""")


def told_apart(variants: Sequence[Variant]) -> list[Variant]:
    """Where a family's words spell two requests alike, each name gets a digest."""
    digests = [digest((it.assumptions, it.knobs)) for it in variants]
    meanings = Counter(
        name for name, _ in set(zip((it.name for it in variants), digests, strict=True))
    )
    return [
        replace(it, name=f"{it.name}_{mark}") if meanings[it.name] > 1 else it
        for it, mark in zip(variants, digests, strict=True)
    ]


def module_name(words: list[str]) -> str:
    name = word(NOT_IN_A_MODULE.sub("_", "_".join(words)))
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME - 9].rstrip('_')}_{digest(name)}"
    taken = name in (GENERIC, "table", "op", "nn") or keyword.iskeyword(name)
    return f"with_{name or 'defaults'}" if taken or not name.isidentifier() else name


def word_for(name: str, value: object, label_text: bool) -> str:
    if isinstance(value, bool):
        return name if value else f"no_{name}"
    if isinstance(value, MultipleOf | AtMost):
        return f"{name}_{'x' if isinstance(value, MultipleOf) else 'max'}{value.n}"
    if isinstance(value, str):
        return f"{name}_{value}" if label_text else value
    return f"{name}{'_' * name[-1].isdigit()}{spelled(value)}"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
