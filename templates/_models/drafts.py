"""Verifies drafts in one call, on a serving cache that stands in for a transformers cache's states.

Meanwhile that cache's layer has a subclass, whose `crop` only lowers a count. Any other use of
its recurrent states first puts them back. The convolution's state never leaves it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._shared.cache import Cache
from .._shared.dispatch.dispatcher import NotSpecialized
from .._shared.journal import DRAFTED, SHORT
from .._shared.operation import autocast
from .._shared.recurrences import turned
from .known import STOCK

_STATES, _HISTORY = "recurrent_states", "recurrent_states_history"


class Journal:
    """`recorded` tokens came since the last `crop`, and `accepted` of their drafts stand."""

    def __init__(self, layer: Any, cache: Cache, v_first: bool) -> None:
        self.states, self.history = getattr(layer, _STATES), getattr(layer, _HISTORY)
        self.cache, self.v_first, self.dtype = cache, v_first, self.states[0].dtype
        self.slots = tuple(range(len(cache.tensors[0])))
        self.recorded = self.accepted = 0
        window = layer.conv_states[0]
        window = pad(window, (cache.width - window.shape[2], 0))
        cache.write(self.slots, window, turned(self.states[0], v_first))

    def takes(self, x: Tensor) -> bool:
        held = self.cache.tensors[0]
        return (len(x), x.dtype, x.device) == (len(held), held.dtype, held.device)

    def verify(self, mixer: Callable[..., Tensor], tokens: Sequence[Tensor]) -> Tensor:
        """Packed and with slots, as in a server, so that one entry serves both."""
        (rows, length, _), device = tokens[0].shape, tokens[0].device
        drafts = min(length, self.cache.max_drafts)
        y = mixer(
            *(tokens if rows == 1 else [it.flatten(0, 1)[None] for it in tokens]),
            cache=self.cache,
            slots=_integers(self.slots, device),
            cu_seqlens=_integers(range(0, rows * length + 1, length), device),
            drafts=_integers((drafts,) * rows, device),
            accepted=_integers((self.accepted,) * rows, device),
            max_length=length,
        )
        self.recorded, self.accepted = length, drafts
        return y.view(rows, length, *y.shape[2:])

    def can_reject(self, tokens: int) -> bool:
        return 0 <= tokens <= min(self.recorded, self.accepted)

    def put_back(self) -> None:
        """The last state, and the one before each recorded token."""
        self.states[0] = self._read(self.cache, self.accepted)
        # A short call lies whole in the journal, so all its tokens can count as drafts.
        *rest, cursors = self.cache.tensors
        cursors = cursors.clone()
        cursors[..., DRAFTED] = self.recorded
        whole = self.cache.on([*rest, cursors])
        self.history[0].extend([self._read(whole, it) for it in range(self.recorded)])

    def _read(self, cache: Cache, accepted: int) -> Tensor:
        _, state = cache.read(self.slots, [accepted] * len(self.slots))
        return turned(state, self.v_first).to(self.dtype).contiguous()


def is_verify(layer: Any, length: int) -> bool:
    """Whether this layer of a cache keeps a state for each token, and a journal could."""
    kept = getattr(layer, "recurrent_states_to_keep", None) or 0
    is_stock = type(layer).__module__ == "transformers.cache_utils"
    return is_stock and 0 < kept and 0 < length <= min(kept + 1, SHORT)


def verified(
    layer: Any,
    mixer: Callable[..., Tensor],
    tokens: Sequence[Tensor],
    new_cache: Callable[..., Cache],
    v_first: bool,
) -> Tensor | None:
    """`mixer(*tokens, **keywords)`, or None if the layer is to keep plain states."""
    (x,), journal = autocast(tokens[0]), getattr(layer, "kernfit_journal", None)
    if journal is not None and journal.recorded:
        _decline(layer)  # as an assistant does, it may crop several calls at once
    if getattr(layer, "kernfit_declined", None) is _kept(layer)[_HISTORY]:
        return None
    if journal is None or not journal.takes(x):
        cache = new_cache(dtype=x.dtype, max_drafts=SHORT - 1, device=x.device)
        journal = layer.kernfit_journal = Journal(layer, cache, v_first)
        layer.kernfit_kept = {_STATES: journal.states, _HISTORY: journal.history}
        layer.__class__ = _watched(layer.__class__)
        journal.states[0] = None
    try:
        return journal.verify(mixer, tokens)
    except NotSpecialized:  # under KERNFIT_STRICT, and no kernel has run
        _decline(layer)
        return None


def _kept(layer: Any) -> Any:
    """What its properties hide. In `__dict__`, torch 2.11's Dynamo would find them again."""
    return getattr(layer, "kernfit_kept", None) or vars(layer)


def _decline(layer: Any) -> None:
    """Until `activate_past_recording` starts another history."""
    layer.kernfit_declined = getattr(layer, _HISTORY)


def _settle(layer: Any) -> None:
    """Leaves the layer as the stock model would have."""
    if layer.kernfit_journal is not None:
        with torch.inference_mode(False):  # the cache may go on outside it
            layer.kernfit_journal.put_back()
        layer.kernfit_journal = None
    if not torch.compiler.is_compiling():
        layer.__class__ = getattr(layer, STOCK)
        vars(layer).update(vars(layer).pop("kernfit_kept"))


def _settling(name: str) -> property:
    def read(layer: Any) -> Any:
        _settle(layer)
        return _kept(layer)[name]

    def write(layer: Any, value: Any) -> None:
        _settle(layer)
        _kept(layer)[name] = value

    return property(read, write)


@functools.cache
def _watched(stock: Any) -> type:
    def crop(layer: Any, tokens_to_remove: int) -> None:
        journal, rejected = layer.kernfit_journal, -int(tokens_to_remove)
        if not (journal and layer.record_past and journal.can_reject(rejected)):
            _settle(layer)
            return stock.crop(layer, tokens_to_remove)
        journal.recorded, journal.accepted = 0, journal.accepted - rejected
        journal.history[0] = []
        layer.is_recurrent_states_initialized[0] = False  # so it crops only the rest
        try:
            return stock.crop(layer, tokens_to_remove)
        finally:
            layer.is_recurrent_states_initialized[0] = True

    def reduce(layer: Any, protocol: int) -> Any:
        _settle(layer)
        return layer.__reduce_ex__(protocol)

    members = {STOCK: stock, "__module__": stock.__module__, "__reduce_ex__": reduce}
    members |= {name: _settling(name) for name in (_STATES, _HISTORY)}
    return type(stock.__name__, (stock,), members | {"crop": crop})


@functools.lru_cache(256)
def _integers(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)
