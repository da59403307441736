"""`accelerate` and `restore`.

A layer gets a subclass of its class, under the same name. So other models keep theirs, and
copies, replicas and whatever finds layers by class or by name work as before.
"""

import functools
import importlib
import importlib.util
import inspect
import logging
import sys
from collections import Counter
from collections.abc import Container
from types import MethodType, ModuleType
from typing import Any, TypeVar

from torch import nn

from .._shared.supported import dotted, release
from .known import BACKBONES, DROPS_BOUNDS, RELEASES, SERVED_BY, STOCK
from .passing import passing_bounds

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("kernfit")
_SURROUNDING = BACKBONES.keys() | DROPS_BOUNDS.keys()
_BOUNDS_DROPPED = (
    "its forward has been replaced, so packed sequences may see each other"
)


class NotUnderstood(Exception):
    """Why a layer is left alone."""


def accelerate(model: Model) -> Model:
    """Run this model's recurrent layers on these kernels. Changes it in place, and returns it.

    Layers that are not understood are left alone, and named in a warning. Raises ValueError
    if that leaves none.
    """
    replaced, left = Counter[str](), Counter[str]()
    for layer in _layers(model):
        stock = _stock(layer)
        try:
            if _is_recurrent(layer, stock):
                _check(layer, stock)
                _become(layer, _accelerated(stock))
                replaced[stock.__name__] += 1
        except NotUnderstood as reason:
            left[f"{stock.__name__} ({reason})"] += 1
    for module in filter(_surrounds, _layers(model) if replaced else []):
        stock = _stock(module)
        if _is_patched(module, stock, _known(stock, _SURROUNDING)):
            left[f"{stock.__name__} ({_BOUNDS_DROPPED})"] += 1
        else:
            _become(module, _accelerated(stock))
    name, alone = type(model).__name__, f"; left alone {_listed(left)}" * bool(left)
    if not replaced:
        raise ValueError(f"{name} has no layer that kernfit can accelerate{alone}")
    level = logging.WARNING if left else logging.INFO
    _log.log(level, "%s: accelerated %s%s", name, _listed(replaced), alone)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place. Returns the model."""
    layers = [it for it in _layers(model) if hasattr(type(it), STOCK)]
    for layer in layers:
        if _stock(layer) is type(layer):
            raise ValueError(
                f"{type(layer).__name__} got another class after `accelerate`, as from "
                "`fully_shard`; expected `restore` before that"
            )
    for layer in layers:
        _become(layer, _stock(layer))
    return model


def _layers(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a torch.nn.Module")
    return list(model.modules())


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _stock(layer: nn.Module) -> type:
    cls = type(layer)
    return vars(cls).get(STOCK, cls)


def _known(cls: type, paths: Container[str] = SERVED_BY) -> type | None:
    return next((it for it in cls.__mro__ if _path(it) in paths), None)


def _is_recurrent(layer: nn.Module, stock: type) -> bool:
    """Recognizes even an unknown layer, by its convolution or library, so as to warn of it."""
    if _known(stock, BACKBONES):
        return False
    convolves = any(name == "conv1d" for name, _ in layer.named_children())
    return bool(_known(stock)) or convolves or stock.__module__.startswith("fla.layers")


def _surrounds(module: nn.Module) -> bool:
    """Whether this module still needs patching, to find a call's bounds or pass them on."""
    known = _known(type(module), _SURROUNDING)
    if known is None or hasattr(type(module), STOCK):
        return False
    if _path(known) in BACKBONES:
        return any(hasattr(type(it), STOCK) for it in module.modules())
    _, last = DROPS_BOUNDS[_path(known)]
    return release(sys.modules["transformers"].__version__) <= last


def _module_for(known: type) -> ModuleType:
    name = f"{__package__}.{SERVED_BY[_path(known)]}"
    if importlib.util.find_spec(name) is None:
        raise NotUnderstood(
            "this package lacks its families: see `kernfit init --model`"
        )
    return importlib.import_module(name)


def _check(layer: nn.Module, stock: type) -> None:
    known = _known(stock)
    if known is None:
        raise NotUnderstood(f"{stock.__module__} is not known")
    library = known.__module__.partition(".")[0]
    version, (first, last) = sys.modules[library].__version__, RELEASES[library]
    if not first <= release(version) <= last:
        span = " to ".join(dict.fromkeys(map(dotted, (first, last))))
        raise NotUnderstood(f"{library} is {version}; known: {span}")
    if _is_patched(layer, stock, known):
        raise NotUnderstood("its forward has been replaced")
    if reason := _module_for(known).objection(layer):
        raise NotUnderstood(reason)


def _is_patched(layer: nn.Module, stock: Any, known: Any) -> bool:
    """Whether `forward` was replaced, on the class or the instance.

    Hooks for `device_map` keep the method that they wrap.
    """
    scope = getattr(inspect.unwrap(stock.forward), "__globals__", {})
    own = vars(layer).get("_old_forward", layer.forward)
    return (
        scope.get("__name__") != known.__module__
        or getattr(own, "__func__", None) is not type(layer).forward
    )


@functools.cache
def _accelerated(stock: type) -> type:
    known = _known(stock, SERVED_BY.keys() | DROPS_BOUNDS.keys())
    assert known is not None
    if _path(known) in DROPS_BOUNDS:
        methods = passing_bounds(stock, DROPS_BOUNDS[_path(known)][0])
    elif _path(known) in BACKBONES:
        methods = _module_for(known).methods(stock)
    else:
        methods = _module_for(known).methods(known)
    members = {STOCK: stock, "__module__": stock.__module__, "__reduce_ex__": _reduce}
    return type(stock.__name__, (stock,), members | methods)


def _become(layer: nn.Module, cls: Any) -> None:
    before: Any = type(layer)
    layer.__class__ = cls
    for name in ("forward", "_old_forward"):
        if getattr(vars(layer).get(name), "__func__", None) is before.forward:
            setattr(layer, name, MethodType(cls.forward, layer))


def _reduce(layer: nn.Module, _: int) -> tuple[Any, ...]:
    """Pickle cannot find a class that is made at run time."""
    return _blank, (_stock(layer),), layer.__getstate__()


def _blank(stock: type) -> Any:
    return object.__new__(_accelerated(stock))
