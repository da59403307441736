"""Which of a model's layers can be served, and why another cannot."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import Any

from torch import nn

from .._shared.pytorch.context_parallel import check_parallel
from .._shared.supported import dotted, release
from .architectures import UNSERVED
from .known import BACKBONES, FLA_RELEASE, LAYERS, STOCK, path_of
from .known_code import is_known

Backbones = dict[nn.Module, nn.Module]  # the model that each module is in
Left = dict[nn.Module, "NotUnderstood"]
Replace = Callable[
    [list[Any], list[nn.Module]], Left
]  # layers, among a model's modules


class NotUnderstood(Exception):
    """Why a layer is left alone."""


class NewCode(NotUnderstood):
    """A library has changed a layer, which is no reason to stop a program."""


def sorted_out(
    modules: list[nn.Module], backbones: Backbones, replace: Replace
) -> tuple[list[Any], Left]:
    """The recurrent layers that can be served, and why each other cannot."""
    layers, left, probed = [], {}, functools.cache(_probed)
    for it in modules:
        if _is_recurrent(it, stock_of(it)):
            try:
                probe = functools.partial(probed, replace, backbones.get(it))
                _check(it, stock_of(it), probe)
                layers.append(it)
            except NotUnderstood as reason:
                left[it] = reason
    return layers, left


def require_all(
    group: Any, layers: list[Any], left: Left, backbones: Backbones
) -> None:
    """A layer that saw only its rank's segment would give a wrong result."""
    check_parallel(group)
    left = dict(left)
    for it in layers:
        model = backbones.get(it)
        known = None if model is None else known_base(stock_of(model), BACKBONES)
        if model is None or known is None or BACKBONES[path_of(known)] != "backbones":
            left[it] = NotUnderstood("it is in no known model of transformers")
        elif is_patched(model, stock_of(model), known):
            left[model] = NotUnderstood("its forward has been replaced")
    if left:
        raise ValueError(
            f"process_group needs every recurrent layer; kernfit leaves {reasons(left)}"
        )


def counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).items())


def reasons(left: Left) -> str:
    return counted(f"{type(it).__name__} ({reason})" for it, reason in left.items())


def stock_of(layer: nn.Module) -> type:
    cls = type(layer)
    return vars(cls).get(STOCK, cls)


def known_base(cls: type, paths: Container[str] = LAYERS) -> type | None:
    return next((it for it in cls.__mro__ if path_of(it) in paths), None)


def _is_recurrent(layer: nn.Module, stock: type) -> bool:
    """Recognizes even an unknown layer, by its convolution or library, so as to warn of it."""
    if known_base(stock) or stock.__name__ in UNSERVED:
        return True
    convolves = any(name == "conv1d" for name, _ in layer.named_children())
    return convolves or stock.__module__.startswith("fla.layers")


def module_named(name: str) -> ModuleType:
    name = f"{__package__}.{name}"
    if importlib.util.find_spec(name) is None:
        raise NotUnderstood(
            "this package lacks its families: see `kernfit init --model`"
        )
    return importlib.import_module(name)


def _check(layer: nn.Module, stock: type, probed: Callable[[type], str | None]) -> None:
    known = known_base(stock)
    if known is None:
        if stock.__name__ in UNSERVED:
            raise NotUnderstood(f"kernfit does not serve {UNSERVED[stock.__name__]}")
        raise NotUnderstood(f"{stock.__module__} is not known: see `register`")
    if is_patched(layer, stock, known):
        raise NotUnderstood("its forward has been replaced")
    form, is_flas = LAYERS[path_of(known)], path_of(known).startswith("fla.")
    if is_flas and release(version := sys.modules["fla"].__version__) != FLA_RELEASE:
        raise NewCode(f"fla is {version}; known: {dotted(FLA_RELEASE)}")
    module = module_named(form.partition(".")[0] if isinstance(form, str) else "calls")
    is_new = not (is_flas or isinstance(form, str) and is_known(known.__module__))
    if is_new and (reason := probed(known)):
        raise NewCode(f"its code is not known, and {reason}")
    if isinstance(form, str) and (reason := module.objection(layer)):
        raise NotUnderstood(reason)


def _probed(replace: Replace, backbone: Any, known: type) -> str | None:
    """Why these layers of this model fail the probe, if they do."""
    if backbone is None:
        return "it is in no model that the probe can build"
    try:
        model, probe = known_base(stock_of(backbone), BACKBONES), module_named("probe")
        return probe.disagreement(model, backbone.config, known, replace)
    except Exception as problem:  # unknown code can fail in any way
        return f"the probe raised {type(problem).__name__}: {problem}"


def _bare(forward: Any) -> Any:
    """transformers wraps a decoder layer's anew for each subclass, such as FSDP's."""
    name = getattr(getattr(forward, "__code__", None), "co_name", None)
    return (
        _bare(forward.__wrapped__) if name == "forward_with_checkpointing" else forward
    )


def is_patched(layer: nn.Module, stock: Any, known: Any) -> bool:
    """Whether `forward` was replaced, on the class or the instance.

    Hooks for `device_map` keep the method that they wrap.
    """
    owner = next(it for it in known.__mro__ if "forward" in vars(it))
    scope = getattr(inspect.unwrap(stock.forward), "__globals__", {})
    own = vars(layer).get("_old_forward", layer.forward)
    return (
        _bare(stock.forward) is not _bare(known.forward)
        or scope.get("__name__") != owner.__module__
        or getattr(own, "__func__", None) is not type(layer).forward
    )
