"""Passes a packed batch's bounds through a module that would drop them."""

import functools
from typing import Any

KEYWORDS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")


class Relaying:
    """Stands for `module` in one call of its `forward`, and gives `child` the bounds."""

    def __init__(self, module: Any, child: str, bounds: dict[str, Any]) -> None:
        self._module, self._child, self._bounds = module, child, bounds

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        return (
            functools.partial(found, **self._bounds) if name == self._child else found
        )


def relayed(stock: Any, child: str) -> dict[str, Any]:
    @functools.wraps(stock.forward)  # transformers reads its signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        bounds = {it: keywords[it] for it in KEYWORDS if keywords.get(it) is not None}
        module = Relaying(self, child, bounds) if bounds else self
        return stock.forward(module, *arguments, **keywords)

    return {"forward": forward}
