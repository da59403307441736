"""A variant's name: its entry's, or words that spell its assumptions."""

import hashlib
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from kernfit.config.spelling import spelled, word
from kernfit.config.variants import GENERIC, Variant
from kernfit.errors import UserError, quoted
from kernfit.templates._shared.assumptions import AtMost, MultipleOf

LONGEST_NAME, LONGEST_ABRIDGED = 72, 48
TAKEN = (GENERIC, "table", "op", "nn")
DIGEST = re.compile("[0-9a-f]{8}")
TITLE = re.compile("[a-z](_?[a-z0-9])*")
NOT_IN_A_MODULE = re.compile(r"""["'\\/.:*?<>|\x00-\x1f]""")


def told_apart(variants: Sequence[Variant]) -> list[Variant]:
    """Where a family's words spell two requests alike, each gets a digest."""
    digests = [digest((it.assumptions, it.knobs)) for it in variants]
    meanings = Counter(
        key for key, _ in set(zip((it.key for it in variants), digests, strict=True))
    )
    return [
        (
            replace(it, name=f"{it.name}_{mark}", key=f"{it.key}_{mark}")
            if meanings[it.key] > 1
            else it
        )
        for it, mark in zip(variants, digests, strict=True)
    ]


def record_key(words: Sequence[str]) -> str:
    name = _joined(words)
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME - 9].rstrip('_')}_{digest(name)}"
    return _importable(name)


def module_name(words: Sequence[str]) -> str:
    """If the words are too many, the first of those that fix something, and a digest."""
    name = _joined(words)
    if len(name) > LONGEST_NAME:
        fixing = [it for it in words if not it.startswith("any_")]
        while len(_joined(fixing)) > LONGEST_ABRIDGED:
            fixing.pop()
        name = _joined([*fixing, digest(name)])
    return _importable(name)


def checked_title(value: object) -> str:
    """An entry's `name`."""
    title = word(value) if isinstance(value, str) else ""
    if not TITLE.fullmatch(title) or len(title) > LONGEST_ABRIDGED or _is_taken(title):
        raise UserError(
            f"{quoted(value)} is not valid; expected up to {LONGEST_ABRIDGED} letters, digits "
            "and single underscores, a letter first, and neither a keyword of Python nor "
            + ", ".join(TAKEN)
        )
    return title


def titled(title: str, variants: Sequence[Variant]) -> list[Variant]:
    """One entry's variants of one pass, under its name and the words in which they differ."""
    return [
        replace(it, title=title, name=module_name([title, *words]))
        for it, words in zip(variants, own_words(variants), strict=True)
    ]


def own_words(variants: Sequence[Variant]) -> list[list[str]]:
    """For each, its words that some of the others lack. Digests stay only if needed."""
    counts = Counter(it for variant in variants for it in set(variant.words))
    own = [[it for it in v.words if counts[it] < len(variants)] for v in variants]
    plain = [[it for it in words if not DIGEST.fullmatch(it)] for words in own]
    enough = len(set(map(tuple, plain))) == len(set(map(tuple, own)))
    return plain if enough else own


def free_title(text: str, words: Sequence[str], taken: Collection[str]) -> str:
    """A valid name from any text and as many of the words as fit, numbered if need be."""
    parts = [re.sub("[^a-z0-9]+", "_", it.lower()).strip("_") for it in (text, *words)]
    first = (
        parts[0]
        if parts[0][:1].isalpha() and not _is_taken(parts[0])
        else f"for_{parts[0]}"
    )
    title = first[: LONGEST_ABRIDGED - 4].rstrip("_")
    for it in filter(None, parts[1:]):
        title += f"_{it}" * (len(title + it) < LONGEST_ABRIDGED - 4)
    numbered = (f"{title}_{it}" for it in itertools.count(2))
    names = itertools.chain([title], numbered)
    return next(it for it in names if it not in taken and not _is_taken(it))


def name_digests(variants: Iterable[Variant]) -> dict[str, str]:
    """For each name that entries have, a digest of all that it stands for."""
    meanings: dict[str, list[tuple[str, str]]] = {}
    for it in variants:
        if it.title:
            meaning = digest((it.assumptions, it.knobs))
            meanings.setdefault(it.title, []).append((it.label, meaning))
    return {title: digest(sorted(it)) for title, it in sorted(meanings.items())}


def _joined(words: Sequence[str]) -> str:
    return word(NOT_IN_A_MODULE.sub("_", "_".join(words)))


def _is_taken(name: str) -> bool:
    return name in TAKEN or keyword.iskeyword(name)


def _importable(name: str) -> str:
    usable = name.isidentifier() and not _is_taken(name)
    return name if usable else f"with_{name or 'defaults'}"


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
