"""Makes Triton's interpreter faster, and changes no result."""

from typing import Any

import triton.language as tl

from ..private_triton import Method, seam, wrap

MOST_CONSTANTS = 4096


def take_shortcuts() -> None:
    _patch_once_a_launch()
    _remember_types()
    _remember_constants()


def _patch_once_a_launch() -> None:
    """Each call of a helper patches the language anew, which is most of its time."""
    patched: dict[tuple[bool, ...], Any] = {}
    no_patches = seam("patches")

    def launch(original: Method, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        try:
            return original(*args, **kwargs)
        finally:
            for scope in reversed(patched.values()):
                scope.restore()
            patched.clear()

    def patch(original: Method, function: Any) -> Any:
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
            blocks[key] = vars(self) | {"_dims": dims}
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

    def broadcast(original: Method, semantic: Any, a: Any, b: Any) -> Any:
        if getattr(a.type, "_dims", 0) == getattr(b.type, "_dims", 1):
            return a, b
        return original(semantic, a, b)

    def promote(
        original: Method, semantic: Any, a: Any, b: Any, *rest: Any, **more: Any
    ) -> Any:
        if type(a) is type(b) is tl.tensor and a.dtype.name == b.dtype.name:
            if a.dtype.name in ("fp32", "int32", "int64"):
                return semantic.broadcast_impl_value(a, b)
        return original(semantic, a, b, *rest, **more)

    wrap("new tile type", block)
    wrap("new tensor", tensor)
    wrap("numpy dtype", array)
    wrap("broadcast", broadcast)
    wrap("promote", promote)


def _remember_constants() -> None:
    """An integer beside a tensor of integers becomes the same tile each time."""
    tiles: dict[tuple[str, int], Any] = {}

    def promote(
        original: Method, semantic: Any, a: Any, b: Any, *rest: Any, **more: Any
    ) -> Any:
        tensor, number = (a, b) if type(b) is int else (b, a)
        if type(number) is not int or type(tensor) is not tl.tensor:
            return original(semantic, a, b, *rest, **more)
        key = tensor.type.name, number
        if key in tiles:
            return (a, tiles[key]) if tensor is a else (tiles[key], b)
        pair = original(semantic, a, b, *rest, **more)
        if tensor.dtype.name in ("int32", "int64"):
            if len(tiles) >= MOST_CONSTANTS:
                tiles.clear()
            tiles[key] = pair[tensor is a]
        return pair

    wrap("promote", promote)
