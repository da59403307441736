"""Problems that the user can fix, reported as one message without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """Wrong usage, config or template. The command exits with status 2."""


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a problem is."""
    try:
        yield
    except UserError as problem:
        raise UserError(f"{place}: {problem}") from None


def suggest(wrong: object, valid: Iterable[object]) -> str:
    """The valid name that this may be a slip for, and the others if they are few."""
    names = {str(name).lower(): str(name) for name in valid}
    if not names:
        return "nothing is valid here"
    words = [it for it in names if not it.isdigit()]  # no number is a slip for another
    nearest = difflib.get_close_matches(str(wrong).lower()[:80], words, 1, cutoff=0.4)
    if not nearest:
        return f"expected {'one of ' * (len(names) > 1)}{', '.join(names.values())}"
    listing = f" (valid: {', '.join(names.values())})" if 1 < len(names) <= 24 else ""
    return f"did you mean {names[nearest[0]]!r}?{listing}"


def quoted(value: object) -> str:
    """User text, safe and short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
