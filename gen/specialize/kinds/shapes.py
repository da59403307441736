"""The shapes of tiles. An extent is a number, a constexpr's text, or None if unknown."""

from itertools import zip_longest

Extent = int | str | None
Shape = tuple[Extent, ...] | None  # None if not even the rank is known


def broadcast(*shapes: Shape) -> Shape:
    result: list[Extent] = []
    for shape in shapes:
        if shape is None:
            return None
        pairs = zip_longest(reversed(result), reversed(shape), fillvalue=1)
        result = [_wider(*it) for it in pairs][::-1]
    return tuple(result)


def _wider(a: Extent, b: Extent) -> Extent:
    return a if _covers(a, b) else b if _covers(b, a) else None


def _covers(a: Extent, b: Extent) -> bool:
    """An extent over 1 stays whatever it meets, or else the kernel does not compile."""
    return b == 1 or (a is not None and a == b) or (isinstance(a, int) and a > 1)


def covers(a: Shape, b: Shape) -> bool:
    """Whether a tile of shape `a` certainly keeps it when it meets one of shape `b`."""
    if b == () or a is None or b is None:
        return b == ()
    return len(a) >= len(b) and all(map(_covers, reversed(a), reversed(b)))


def either(a: Shape, b: Shape) -> Shape:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))
