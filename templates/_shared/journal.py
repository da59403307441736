"""The sizes of a cache's row, which its kernels, its declarations and `Cache` share."""

SHORT = 8  # the most tokens of a sequence that is not cut into chunks
MANY = 3  # long sequences, from which on their number changes no tiling
ENTRIES = 16  # the tokens that a journal holds
# Several programs read a ring while one appends, so it has room for SHORT more than they read.
KEY_RING = ENTRIES + SHORT
# A cursor's fields: the journal's entries; the drafts among them; the next token's place in
# the ring of keys, and in that of inputs; and whether the writes have their low plane.
COUNT, DRAFTED, KEY_PLACE, INPUT_PLACE, IS_EXACT = FIELDS = range(5)


def input_ring(W: int, max_drafts: int) -> int:
    """The convolution's inputs that a row holds: those that a call reads, and those that it leaves."""
    return 2 * (W - 1) + max_drafts
