"""`accelerate` and `restore`.

A layer gets a subclass of its class, under the same name. So other models keep theirs, and
copies, replicas and whatever finds layers by class or by name work as before.
"""

import functools
import logging
import sys
from collections import ChainMap
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import nn

from .._shared.supported import release
from .choosing import (
    Left,
    NewCode,
    NotUnderstood,
    counted,
    is_patched,
    known_base,
    module_named,
    reasons,
    require_all,
    sorted_out,
    stock_of,
)
from .known import BACKBONES, DROPS_BOUNDS, LAYERS, RANKS, STOCK, path_of
from .known import register as register
from .passing import passing_bounds

Model = TypeVar("Model")  # a module, or a pipeline that holds one

_log = logging.getLogger("kernfit")
_SURROUNDING = ChainMap[str, Any](BACKBONES, DROPS_BOUNDS)
_BOUNDS_DROPPED = (
    "its forward has been replaced, so packed sequences may see each other"
)


class _Ranks(NamedTuple):
    group: Any

    def __deepcopy__(self, _: Any) -> "_Ranks":
        return self


def accelerate(model: Model, *, process_group: Any = None) -> Model:
    """Run this model's recurrent layers on these kernels. Changes it in place, and returns it.

    Layers that are not understood are left alone, and named in a warning. Raises ValueError
    if that leaves none, unless it is for code that is not known.

    With `process_group`, its ranks hold each row's segments in order.
    """
    modules, name = _layers(_model_in(model)), type(model).__name__
    models = [it for it in modules if known_base(type(it), BACKBONES)]
    backbones = {layer: it for it in models for layer in it.modules()}
    layers, left = sorted_out(modules, backbones, _replace)
    if process_group is not None:
        require_all(process_group, layers, left, backbones)
    left |= _replace(layers, modules)
    alone = f"; left alone {reasons(left)}" * bool(left)
    if not (layers or any(isinstance(it, NewCode) for it in left.values())):
        raise ValueError(f"{name} has no layer that kernfit can accelerate{alone}")
    for it in {*layers, *models}:
        _set_ranks(it, process_group)
    replaced = counted(type(it).__name__ for it in layers) or "nothing"
    level = logging.WARNING if left else logging.INFO
    _log.log(level, "%s: accelerated %s%s", name, replaced, alone)
    return model


def _replace(layers: list[Any], modules: list[nn.Module]) -> Left:
    """These layers, and those of the modules that surround them. Returns those that stay."""
    left: Left = {}
    for it in layers:
        _become(it, _accelerated(stock_of(it)))
    for it in filter(_surrounds, modules if layers else []):
        if is_patched(it, stock_of(it), known_base(type(it), _SURROUNDING)):
            left[it] = NotUnderstood(_BOUNDS_DROPPED)
        else:
            _become(it, _accelerated(stock_of(it)))
        blocks = getattr(it, "layers", None)
        for index, block in enumerate(blocks if type(blocks) is nn.ModuleList else ()):
            for layer in set(layers).intersection(block.modules()):
                vars(layer).setdefault("layer_idx", index)  # RecurrentGemma's have none
    return left


def _set_ranks(module: nn.Module, group: Any) -> None:
    vars(module).pop(RANKS, None)
    if group is not None:
        vars(module)[RANKS] = _Ranks(group)


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place. Returns the model."""
    layers = [it for it in _layers(_model_in(model)) if hasattr(type(it), STOCK)]
    for layer in layers:
        if stock_of(layer) is type(layer):
            raise ValueError(
                f"{type(layer).__name__} got another class after `accelerate`, as from "
                "`fully_shard`; expected `restore` before that"
            )
    for layer in layers:
        _become(layer, stock_of(layer))
        _set_ranks(layer, None)
    return model


def _model_in(given: Any) -> Any:
    """A pipeline's model, or else what is given."""
    pipelines = sys.modules.get("transformers.pipelines.base")
    return given.model if pipelines and isinstance(given, pipelines.Pipeline) else given


def _layers(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a torch.nn.Module")
    return list(model.modules())


def _surrounds(module: nn.Module) -> bool:
    """Whether this module still needs patching, to find a call's bounds or pass them on."""
    known = known_base(type(module), _SURROUNDING)
    if known is None or hasattr(type(module), STOCK):
        return False
    if path_of(known) in BACKBONES:
        return any(hasattr(type(it), STOCK) for it in module.modules())
    _, last = DROPS_BOUNDS[path_of(known)]
    return last is None or release(sys.modules["transformers"].__version__) <= last


def _accelerated(stock: type) -> type:
    known = known_base(stock, ChainMap(LAYERS, _SURROUNDING))
    if known is None:  # as it is unpickled
        raise ValueError(f"{path_of(stock)} is not known; expected `register` first")
    return _subclass(stock, known, LAYERS.get(path_of(known)))


@functools.cache
def _subclass(stock: type, known: type, form: Any) -> type:
    path = path_of(known)
    methods = {} if form is None else _methods(known, form)
    if path in DROPS_BOUNDS:
        methods = passing_bounds(stock, DROPS_BOUNDS[path][0].split())
    if path in BACKBONES:
        inner = type(stock.__name__, (stock,), methods) if methods else stock
        methods = module_named(BACKBONES[path]).methods(inner)
    members = {STOCK: stock, "__module__": stock.__module__, "__reduce_ex__": _reduce}
    return type(stock.__name__, (stock,), members | methods)


def _methods(known: type, form: Any) -> Any:
    if isinstance(form, str):
        module, _, function = form.partition(".")
        if not function:
            return module_named(module).methods(known)
        form = getattr(module_named(module), function)
    return {"forward": module_named("calls").forward_of(known, form)}


def _become(layer: nn.Module, cls: Any) -> None:
    before: Any = type(layer)
    layer.__class__ = cls
    for name in ("forward", "_old_forward"):
        if getattr(vars(layer).get(name), "__func__", None) is before.forward:
            setattr(layer, name, MethodType(cls.forward, layer))


def _reduce(layer: nn.Module, _: int) -> tuple[Any, ...]:
    """Pickle cannot find a class that is made at run time."""
    return _blank, (stock_of(layer),), layer.__getstate__()


def _blank(stock: type) -> Any:
    return object.__new__(_accelerated(stock))
