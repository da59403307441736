"""Passes a call's bounds through the modules around the layers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .bounds import KEYWORD
from .known import STOCK
from .starts import PACKING

Keywords = dict[str, Any]


def by_keyword(
    stock: Any, prepared: Callable[[Any, Tensor, Keywords], Keywords]
) -> dict[str, Any]:
    """A model's `forward` on the arguments that `prepared(model, input, arguments)` gives."""
    _, *names = inspect.signature(stock.forward).parameters

    @functools.wraps(stock.forward)  # transformers reads its signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments:
            keywords = dict(**dict(zip(names, arguments, strict=False)), **keywords)
        x = keywords.get("inputs_embeds")
        x = keywords.get("input_ids") if x is None else x
        if x is not None:  # or else the model says what is missing
            keywords = prepared(self, x, keywords)
        return stock.forward(self, **keywords)

    return {"forward": forward}


class _PassingBounds:
    """Stands for `module` in one call of its `forward`, and gives `children` the bounds."""

    forward = None  # by which transformers sees that a call is checkpointed already

    def __init__(self, module: Any, children: list[str], bounds: Keywords) -> None:
        self._module, self._children, self._bounds = module, children, bounds

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if name in self._children and isinstance(found, nn.ModuleList):
            return [functools.partial(it, **self._bounds) for it in found]
        if name in self._children and hasattr(type(found), STOCK):
            return functools.partial(found, **self._bounds)
        return found


def passing_bounds(stock: Any, children: list[str]) -> dict[str, Any]:
    """A `forward` that passes the bounds to `children`, for a module whose own drops them."""

    @functools.wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        names = (KEYWORD,) if KEYWORD in keywords else PACKING
        bounds = {it: keywords[it] for it in names if keywords.get(it) is not None}
        module = _PassingBounds(self, children, bounds) if bounds else self
        return stock.forward(module, *arguments, **keywords)

    return {"forward": forward}
