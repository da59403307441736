"""Cuts prefills where the radix cache wants their states.

A mixer leaves only a sequence's last state. So one call takes all tokens up to the cuts, the
states are copied, and a second call takes the tails. These are short: a cut is at the last
whole chunk, unless another request branches off earlier.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

PADDING = -1


@dataclass
class Pieces:
    """The sequences of one call."""

    requests: list[int] = field(default_factory=list)  # places in the batch, or PADDING
    lengths: list[int] = field(default_factory=list)

    def add(self, request: int, length: int) -> None:
        self.requests.append(request)
        self.lengths.append(length)


def cut(
    lengths: Sequence[int], tracked: Sequence[int | None]
) -> tuple[Pieces, Pieces, list[int]]:
    """The first call, in which the tails are padding; the second; and its tokens' places in the batch."""
    heads, tails, places, start = Pieces(), Pieces(), list[int](), 0
    for request, (length, head) in enumerate(zip(lengths, tracked, strict=True)):
        head = length if head is None else head
        if not 0 <= head <= length:
            raise ValueError(
                f"SGLang wants the state after {head} of a request's {length} new tokens"
            )
        heads.add(request, head)
        if head < length:
            heads.add(PADDING, length - head)
            tails.add(request, length - head)
            places += range(start + head, start + length)
        start += length
    return heads, tails, places
