"""The model around FLA's layers, which finds a call's bounds once for all of them."""

from typing import Any

from torch import Tensor

from .bounds import KEYWORD, find_bounds
from .passing import by_keyword

ATTENDS = (
    "a packed batch has several rows or a mask, and FLA's attention layers would not keep "
    "its sequences apart; expected one row without a mask"
)


def methods(stock: Any) -> dict[str, Any]:
    return by_keyword(stock, _prepared)


def _prepared(model: Any, x: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    mask = keywords.get("attention_mask")
    # Its attention layers know only `cu_seqlens`.
    lacks = getattr(model.config, "attn", None) and keywords.get("cu_seqlens") is None
    fits = len(x) == 1 and mask is None
    bounds = find_bounds(x, mask, keywords, ATTENDS if lacks and not fits else None)
    if lacks and bounds.packed is not False:
        keywords = keywords | {"cu_seqlens": bounds.offsets}
    return keywords | {KEYWORD: bounds}
