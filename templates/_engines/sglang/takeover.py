"""Decides, once a model is loaded, whether to serve it, and puts our parts in place if so."""

import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ..choice import chosen_ops
from . import modes, pages
from . import private_sglang as sglang
from .backend import HybridBackend, RecurrentBackend, Served
from .layers import MIXERS, Mamba2

logger = logging.getLogger(__name__)
_SERVED: WeakKeyDictionary[Any, Served] = WeakKeyDictionary()  # by their runners
_DRAFTERS: WeakSet[Any] = WeakSet()  # the draft models' runners


def install() -> None:
    for function, hook in _HOOKS.items():
        sglang.call_after(function, hook)


def _note_drafter(_: None, runner: Any) -> None:
    if runner.is_draft_worker:
        _DRAFTERS.add(runner)


def _take_over(_: None, runner: Any, *arguments: Any, **keywords: Any) -> None:
    if runner.is_draft_worker:
        return
    ops, model = chosen_ops(), type(runner.model)
    if (layer := sglang.MODELS.get(sglang.name_of(model))) is None:
        return _leave(f"it does not know {model.__name__}")
    kind = MIXERS[layer]
    mixers = [
        kind(it, ops)
        for it in runner.model.modules()
        if sglang.name_of(type(it)) == layer
    ]
    reasons = [
        f"SGLang could not hook {it.__name__}"
        for it in _HOOKS
        if not sglang.is_hooked(it)
    ]
    if reasons := [*reasons, *modes.reasons_to_leave(runner, mixers, _DRAFTERS)]:
        return _leave("; ".join(reasons))
    chosen_ops(kind.operation)
    if for_pools := ", ".join(modes.reasons_for_pools(runner)):
        blank, store = None, f"SGLang's own pools, because of {for_pools}"
    else:
        drafts = modes.max_drafts()
        blank = mixers[0].blank_cache(
            dtype=runner.dtype, max_drafts=drafts, compact=True, device="meta"
        )
        sglang.reshape_pools(runner, *pages.shapes(blank))
        store = "its cache" + (f", with up to {drafts} drafts" if drafts else "")
    if kind is not Mamba2:
        for it in mixers:
            it.layer.forward = it.forward
    invariant = bool(sglang.option("enable_deterministic_inference"))
    _SERVED[runner] = Served({it.layer: it for it in mixers}, blank, invariant)
    _say(
        logging.INFO,
        f"kernfit runs the recurrent layers of {model.__name__} "
        f"with {ops.__name__}.{kind.operation} on {store}",
    )


def _replace_hybrid(stock: Any, runner: Any, *arguments: Any, **keywords: Any) -> Any:
    if runner not in _SERVED:
        return None
    recurrent = RecurrentBackend(runner, _SERVED[runner])
    return HybridBackend(stock.full_attn_backend, recurrent, stock.full_attn_layers)


def _replace_alone(stock: Any, *, model_runner: Any) -> Any:
    """For a model without attention."""
    if model_runner not in _SERVED or isinstance(stock.attn_backend, HybridBackend):
        return None
    recurrent = RecurrentBackend(model_runner, _SERVED[model_runner])
    return sglang.with_backend(stock, recurrent)


def _leave(reason: str) -> None:
    _say(logging.WARNING, f"kernfit leaves this model to SGLang: {reason}")


def _say(level: int, line: str) -> None:
    if sglang.option("tp_rank") == 0:
        logger.log(level, "%s", line)


_HOOKS: dict[Callable[..., Any], Callable[..., Any]] = {
    sglang.LOADS_MODEL: _note_drafter,
    sglang.BEFORE_POOLS: _take_over,
    sglang.WRAPS_BACKEND: _replace_hybrid,
    sglang.BUILDS_BACKENDS: _replace_alone,
}
