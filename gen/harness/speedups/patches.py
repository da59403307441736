"""Installs the speedups. Imported only when kernels are interpreted."""

import functools
from typing import Any

import triton.language as tl

from kernfit.harness.speedups.recipes import remember_recipes
from kernfit.templates._shared.private_triton import Method, seam, wrap


@functools.cache
def speed_up_interpreter() -> None:
    """Patches once a process, for the kernels of every package."""
    _patch_once_a_launch()
    _remember_types()
    remember_recipes()


def _patch_once_a_launch() -> None:
    """Each call of a helper patches the language anew, which is most of its time."""
    patched: dict[tuple[bool, ...], Any] = {}
    served: set[int] = set()
    no_patches = seam("patches")

    def launch(original: Method, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        served.clear()
        try:
            return original(*args, **kwargs)
        finally:
            for scope in reversed(patched.values()):
                scope.restore()
            patched.clear()
            served.clear()

    def patch(original: Method, function: Any) -> Any:
        if id(function.__globals__) in served:
            return no_patches()
        served.add(id(function.__globals__))
        visible = function.__globals__.values()
        key = tuple(any(it is module for it in visible) for module in (tl, tl.core))
        if key not in patched:
            patched[key] = original(function)
        return no_patches()

    wrap("launch", launch)
    wrap("patch language", patch)


def _remember_types() -> None:
    """Most of an operation's time goes into describing the same few tile types anew."""
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    arrays: dict[str, Any] = {}

    def block(original: Method, self: Any, element_ty: Any, shape: Any) -> None:
        dims = tuple([getattr(it, "value", it) for it in shape])
        key = element_ty.name, dims
        if key not in blocks:
            original(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(original: Method, self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            original(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type)
        self.dtype = type.scalar

    def array(original: Method, type: Any) -> Any:
        if type.name not in arrays:
            arrays[type.name] = original(type)
        return arrays[type.name]

    wrap("new tile type", block)
    wrap("new tensor", tensor)
    wrap("numpy dtype", array)
