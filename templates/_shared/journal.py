"""The sizes of a cache's row, which its kernels, its declarations and `Cache` share."""

SHORT = 8  # the most tokens of a sequence that is not cut into chunks
MANY = 3  # long sequences, from which on their number changes no tiling
ENTRIES = 16  # the tokens that a journal holds
# Several programs read a ring while one appends, so it has room for SHORT more than they read.
KEY_RING = ENTRIES + SHORT
# A cursor's fields: the journal's entries; the drafts among them; the next token's place in
# the rings; and whether the writes have their low plane.
COUNT, DRAFTED, POSITION, IS_EXACT = range(4)


def input_ring(W: int) -> int:
    """The convolution's inputs that a row holds. It divides KEY_RING, so one position serves both."""
    return KEY_RING // 2 if W - 1 + SHORT <= KEY_RING // 2 else KEY_RING
