"""Holds an accelerated layer to its stock code, where that code is not known.

The probe builds the model anew without memory, and one layer of it with random weights in
fp32. So it does not matter how the user's model is quantized, adapted, sharded or placed.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from .._shared.dispatch.steering import Steering, steered
from .._shared.launch.gpu import INTERPRETED
from .._shared.launch.launcher import Launcher
from .backbones import attends
from .bounds import KEYWORD, PLAIN
from .choosing import Replace

if INTERPRETED:
    from .._shared.interpreter.interpreted import Interpreted

LENGTHS = (5, 4)  # of the packed sequences
TOLERANCE = 5e-3  # the stock layer may multiply in TF32


class _Reached(Exception):
    """Ends a model's call at the layer, with that layer's arguments."""


class _Generic(dict[str, str]):
    def get(self, *_: Any) -> str:
        return "generic"


def disagreement(model: type, config: Any, stock: type, replace: Replace) -> str | None:
    """Why layers of the class `stock` in such a model cannot be replaced, if they cannot."""
    if not (INTERPRETED or torch.cuda.is_available()):
        return "the probe needs a GPU"
    device = torch.device("cpu" if INTERPRETED else "cuda")
    # With a backend, neither KERNFIT_STRICT nor a capture counts these calls.
    steering = Steering(_Generic(), backend=Interpreted if INTERPRETED else Launcher)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), steered(steering):
        ours, arguments, keywords = _first_call(model, config, stock, replace)
        if keywords.pop(KEYWORD, None) is None:
            return "its model does not pass keywords on to it"
        chance = torch.Generator(device).manual_seed(0)
        _draw_weights(ours.to_empty(device=device).float().eval(), chance)
        layer: Any = object.__new__(stock)
        vars(layer).update(vars(ours))
        given = [*arguments, *keywords.values()]
        width = next(it for it in given if isinstance(it, Tensor)).shape[2]
        x = torch.randn(2, sum(LENGTHS), width, generator=chance, device=device)
        empty = next((it for it in given if isinstance(it, Cache)), None)
        if empty is None:
            return "its model gives it no cache of transformers"
        call = functools.partial(_called, arguments, keywords)
        for name, got, wanted in _comparisons(call, ours, layer, x, empty):
            if got.shape != wanted.shape:
                return f"the probe's {name} has another shape"
            error = (got - wanted).norm() / wanted.norm()
            if not error <= TOLERANCE:
                return f"the probe's {name} differs by {error:.0e}"
    return None


def _first_call(
    model: type, config: Any, stock: type, replace: Replace
) -> tuple[Any, ...]:
    """The first such layer of a model without memory, its arguments and its keywords."""

    def stop(*call: Any) -> None:
        raise _Reached(*call)

    with torch.device("meta"):
        blank = model(copy.deepcopy(config)).bfloat16().eval()  # as experts need
    layer: Any = next(it for it in blank.modules() if type(it) is stock)
    replace([layer], list(blank.modules()))
    ids = torch.zeros(1, 1, dtype=torch.long, device="meta")
    masks: Any = defaultdict(lambda: None) if attends(model) else None
    with layer.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            blank(ids, attention_mask=masks, use_cache=True, **{KEYWORD: PLAIN})
        except _Reached as reached:
            return reached.args
    raise LookupError("its model does not call it")


def _draw_weights(layer: Any, chance: torch.Generator) -> None:
    """Uneven enough for each to matter, with a decay that lets a state last."""
    for name, it in (*layer.named_parameters(), *layer.named_buffers()):
        if "A_log" in name:
            it.uniform_(-3, 0, generator=chance)
        elif it.ndim == 1:
            it.uniform_(0.5, 1.5, generator=chance)
        else:
            it.normal_(0, it[0].numel() ** -0.5, generator=chance)
    if hasattr(layer, "kernfit_derive_buffers"):
        layer.kernfit_derive_buffers()


def _called(
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    layer: nn.Module,
    x: Tensor,
    cache: Cache | None = None,
    first: int = 0,
    **packing: Tensor,
) -> Any:
    """As its model calls it, but on these tokens from position `first`, this cache and no mask."""

    def given(it: Any) -> Any:
        if isinstance(it, Tensor):
            return x if it.ndim == 3 and it.is_floating_point() else None
        return cache if isinstance(it, Cache) else it

    named = {name: given(it) for name, it in keywords.items()}
    if "position_ids" in named:
        named["position_ids"] = first + torch.arange(x.shape[1], device=x.device)[None]
    y = layer(*map(given, arguments), **named | packing)
    return y[0] if isinstance(y, tuple) else y


def _comparisons(
    call: Callable[..., Tensor], ours: Any, stock: Any, x: Tensor, empty: Cache
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """What is compared, our result and the right one."""
    cache, stocks = copy.deepcopy(empty), copy.deepcopy(empty)
    prompt, whole = x[:, :-1].contiguous(), call(stock, x)
    yield "prefill", call(ours, prompt, cache), call(stock, prompt, stocks)
    for kind in ("conv_states", "recurrent_states"):
        for part in stocks.layers[stock.layer_idx :][:1]:  # MiniMax's has none
            if (wanted := getattr(part, kind)[0]) is not None:
                yield "cache", getattr(cache.layers[stock.layer_idx], kind)[0], wanted
    step = call(ours, x[:, -1:].contiguous(), cache, prompt.shape[1])
    yield "step", step, whole[:, -1:]
    offsets = torch.tensor([0, *LENGTHS], device=x.device).cumsum(0).int()
    alone = torch.cat([call(stock, it) for it in x[:1].split(LENGTHS, 1)], 1)
    yield "packed batch", call(ours, x[:1], cu_seq_lens_q=offsets), alone
