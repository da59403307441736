"""Batches of padding for vLLM's profiling run, which has neither a batch nor pages.

They compile the prefill kernels before the first request, and show vLLM the memory that those take.
"""

from collections.abc import Iterator
from typing import Any

import torch

from kernfit.templates._shared.journal import SHORT

SHORTEST = 2 * SHORT  # of a prefill here


def rehearsals(
    tokens: int, most_sequences: int, has_drafts: bool, device: torch.device
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Tokens and the mixers' keywords. Tilings follow the tokens, and whether 1, 2 or more prefills share them."""
    while tokens >= SHORTEST:
        most = min(most_sequences, tokens // SHORTEST)
        for count in sorted({1, min(2, most), most}):
            edges = torch.arange(count + 1, dtype=torch.int32, device=device)
            zeros, length = torch.zeros_like(edges[1:]), tokens // count
            keywords = {
                "cu_seqlens": edges * length,
                "slots": zeros - 1,
                "fresh": zeros == 0,
                "max_length": length,
            }
            counts = {"drafts": zeros, "accepted": zeros} if has_drafts else {}
            yield tokens, keywords | counts
        tokens //= 2
