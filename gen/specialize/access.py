"""The helpers with which templates address tensors. docs/families.md lists them."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace

from kernfit.specialize.algebra import binary, conjunction, product
from kernfit.specialize.nodes import (
    TemplateFault,
    call,
    const,
    integer,
    is_const,
    name,
    same,
    value_of,
)
from kernfit.specialize.scope import INT64, Scope, TensorRef

Fold = Callable[[ast.expr, Scope], ast.expr]
HELPERS = ("load", "store", "inside", "unravel", "wide", "stride")


def wide(index: ast.expr, scope: Scope) -> ast.expr:
    """An index that may be multiplied into an offset."""
    if scope.index_bits == 32 or integer(index) == 0:
        return index
    if same(scope.kind(index).dtype, INT64):
        return index
    return call("tl.cast", index, INT64)


class Access:
    """`tensor[i, j, ...]`: a pointer, and the masks that its indices have."""

    def __init__(self, node: ast.expr, scope: Scope, fold: Fold) -> None:
        match node:
            case ast.Subscript(ast.Name(tensor), index) if tensor in scope.tensors:
                self.tensor = scope.tensors[tensor]
                self.indices = index.elts if isinstance(index, ast.Tuple) else [index]
            case _:
                text = ast.unparse(getattr(node, "value", node))
                raise TemplateFault(f"{text!r} is not a tensor of this family", text)
        self.scope, self.fold = scope, fold
        self.masks: list[ast.expr] = []
        if len(self.indices) != len(self.tensor.sizes):
            raise TemplateFault(
                f"{tensor} has {len(self.tensor.sizes)} dimensions, "
                f"but {ast.unparse(node)} has {len(self.indices)} indices",
                ast.unparse(node),
            )

    def pointer(self, shrink: bool = False) -> ast.expr:
        """With `shrink`, a broadcast dimension leaves the tile's shape."""
        scalars: list[ast.expr] = []
        tiles: list[ast.expr] = []
        dims = zip(self.indices, self.tensor.sizes, self.tensor.strides, strict=True)
        for written, size, stride in dims:
            if isinstance(written, ast.Slice):
                written = written.lower or const(0)
            index = self.fold(written, self.scope)
            tile = self.scope.kind(index).tile
            if tile and integer(stride) == 0:
                if shrink:
                    continue
                tiles.append(call("tl.zeros_like", index))
            elif tile:
                tiles.append(self._term(index, stride))
            elif integer(size) != 1:
                scalars.append(self._term(index, stride))
            self.masks += self._masks(written)
        result: ast.expr = name(self.tensor.pointer)
        for term in scalars + tiles:
            result = binary(result, ast.Add(), term)
        return result

    def view(self, pointer: str) -> TensorRef:
        """The tensor that is left where the indices are `:` or `start:`."""
        kept = [i for i, it in enumerate(self.indices) if isinstance(it, ast.Slice)]
        return replace(
            self.tensor,
            pointer=pointer,
            sizes=tuple(self.tensor.sizes[i] for i in kept),
            strides=tuple(self.tensor.strides[i] for i in kept),
        )

    def _term(self, index: ast.expr, stride: ast.expr) -> ast.expr:
        if integer(stride) == 1:
            return index
        if is_const(index) and is_const(stride):
            return product([index, stride])
        return product([wide(index, self.scope), stride])

    def _masks(self, index: ast.AST) -> Iterator[ast.expr]:
        """An index called `i` is masked by `i_ok`, broadcast as `i` is."""
        match index:
            case ast.Name(i) if f"{i}_ok" in self.scope.kinds:
                yield self.fold(name(f"{i}_ok"), self.scope)
            case ast.Subscript(inner, axes):
                for mask in self._masks(inner):
                    tile = self.scope.kind(mask).tile
                    yield ast.Subscript(mask, axes, ast.Load()) if tile else mask
            case _:
                for child in ast.iter_child_nodes(index):
                    yield from self._masks(child)


def expand(function: str, node: ast.Call, scope: Scope, fold: Fold) -> ast.expr:
    if function in ("load", "store"):
        return _transfer(function, node, scope, fold)
    if function == "stride":
        tensor = scope.tensors[ast.unparse(node.args[0])]
        return tensor.strides[value_of(fold(node.args[1], scope))]
    match function, [fold(it, scope) for it in node.args]:
        case "wide", [index]:
            return wide(index, scope)
        case "inside", [index, size, block]:
            if (n := integer(block)) and scope.divisor(size) % n == 0:
                return const(True)
            return ast.Compare(index, [ast.Lt()], [size])
        case "unravel", [index, *sizes]:
            return _unravel(index, sizes)
    raise TemplateFault(f"wrong arguments in {ast.unparse(node)}", f"{function}(")


def _unravel(index: ast.expr, sizes: list[ast.expr]) -> ast.expr:
    """The coordinates of a flat index into `sizes`, the last varying fastest."""
    parts: list[ast.expr] = []
    for i, size in enumerate(sizes):
        part = index
        for inner in reversed(_merged(sizes[i + 1 :])):
            part = binary(part, ast.FloorDiv(), inner)
        if integer(product(sizes[:i])) != 1:
            part = binary(part, ast.Mod(), size)
        parts.append(const(0) if integer(size) == 1 else part)
    return ast.Tuple(parts, ast.Load())


def _merged(sizes: list[ast.expr]) -> list[ast.expr]:
    """One divisor if it is a number; dynamic ones stay apart, and cannot overflow."""
    return [product(sizes)] if all(map(is_const, sizes)) else sizes


def _transfer(function: str, node: ast.Call, scope: Scope, fold: Fold) -> ast.expr:
    options = {str(it.arg): fold(it.value, scope) for it in node.keywords}
    shrink = bool(value_of(options.pop("shrink", const(False))))
    target = Access(node.args[0], scope, fold)
    pointer = target.pointer(shrink)
    masks = [*target.masks, options.pop("mask", const(True))]
    if shrink and not scope.kind(pointer).tile:
        masks = [it for it in masks if not scope.kind(it).tile]
    mask = conjunction({ast.dump(it): it for it in masks}.values())
    options = {"mask": mask, **options}
    if function == "load":
        options.setdefault("other", const(0))
    if value_of(mask) is True:
        options = {
            key: it for key, it in options.items() if key not in ("mask", "other")
        }
    options = {key: it for key, it in options.items() if value_of(it) is not None}
    values = [fold(it, scope) for it in node.args[1:]]
    result = call(f"tl.{function}", pointer, *values, **options)
    vars(result)["dtype"] = target.tensor.dtype
    return result
