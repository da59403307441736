"""The helpers with which templates address tensors. docs/families.md lists them."""

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from kernfit.specialize.algebra import (
    binary,
    chain,
    compare,
    conjunction,
    factors,
    thinned,
)
from kernfit.specialize.calls import cast
from kernfit.specialize.kinds import ranges, shapes
from kernfit.specialize.kinds.dtypes import Rule
from kernfit.specialize.kinds.kind import Geometry, ranged
from kernfit.specialize.kinds.spelling import (
    bare,
    beside,
    firm,
    having,
    kind_of,
    seen_as,
    settled,
    text_of,
    typed,
)
from kernfit.specialize.memory import transfer
from kernfit.specialize.nodes import (
    TemplateFault,
    call,
    const,
    has_effect,
    integer,
    literal,
    name,
    value_of,
)
from kernfit.specialize.scope import Scope

Fold = Callable[[ast.expr, Scope], ast.expr]
HELPERS = ("load", "store", "inside", "unravel", "wide", "stride")


def wide(index: ast.expr, scope: Scope) -> ast.expr:
    """An index that may be multiplied into an offset."""
    if scope.index_bits == 32 and kind_of(index).types <= {"int", "int32", "int64"}:
        return index
    if scope.index_type is None:
        return cast(index, literal(f"int{scope.index_bits}"), False)
    own = kind_of(index)
    if own.is_wide or own.types == {"int64"} and own.as_one is None:
        return index
    result = cast(index, scope.index_type, own.is_run_time)
    return seen_as(result, replace(kind_of(result), is_wide=True))


def _is_small(product: ast.expr) -> bool:
    kind = kind_of(product)
    return kind.types <= {"int", "int32"} and 0 <= kind.low <= kind.high < 2**31 - 1


def offset(index: ast.expr, stride: ast.expr, scope: Scope) -> ast.expr:
    """Their product, as wide as offsets are. Those of a valid access do not overflow."""
    index = bare(index) or index
    variables, n = factors(stride)
    if not variables and (n == 1 or integer(index) is not None):
        return binary(index, ast.Mult(), stride) if n != 1 else index
    if (times := integer(index)) is None or abs(n * times) >= 2**31:
        if scope.index_type and _is_small(narrow := chain([index, *variables], n)):
            return narrow
        index = wide(index, scope)
        if isinstance(index, ast.Constant):
            return chain(variables, n * value_of(index))
        return chain([index, *variables], n)
    narrow = chain(variables, n * times)
    kind = kind_of(narrow)
    if (
        scope.index_bits == 32
        or kind.is_constexpr
        and 0 <= kind.low <= kind.high < 2**31
    ):
        return narrow
    return chain([wide(variables[0], scope), *variables[1:]], n * times)


def held(stride: ast.expr, scope: Scope) -> ast.expr:
    """A stride as a variable holds it: of one type, whichever tensor it is from."""
    if not scope.in_kernel:
        return stride
    (first, *others), n = factors(stride) if factors(stride)[0] else ([stride], 1)
    dtype = scope.index_type or literal(f"int{scope.index_bits}")
    return cast(chain([cast(first, dtype, False), *others], n), dtype, False)


class Access:
    """`tensor[i, j, ...]`: a pointer, and the masks that its indices have."""

    def __init__(self, node: ast.expr, scope: Scope, fold: Fold) -> None:
        text = ast.unparse(getattr(node, "value", node))
        base = fold(node.value, scope) if isinstance(node, ast.Subscript) else node
        tensor = kind_of(base).tensor
        if tensor is None or not isinstance(node, ast.Subscript):
            raise TemplateFault(f"{text!r} is not a tensor of this family", text)
        if not scope.in_kernel:
            raise TemplateFault(f"launch() cannot subscript the tensor {text}", text)
        self.base, self.tensor, self.text = base, tensor, text
        self.indices = (
            node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        )
        self.scope, self.fold = scope, fold
        self.masks: list[ast.expr] = []
        self.unmasked: list[str] = []
        if len(self.indices) != len(tensor.sizes):
            raise TemplateFault(
                f"{text} has {len(tensor.sizes)} dimensions, "
                f"but {ast.unparse(node)} has {len(self.indices)} indices",
                ast.unparse(node),
            )

    def pointer(self, shrink: bool = False) -> ast.expr:
        """With `shrink`, a broadcast dimension leaves the tile's shape."""
        terms: list[ast.expr] = []
        idle: list[ast.expr] = []  # tiles that give the pointer no more than a shape
        dims = zip(self.indices, self.tensor.sizes, self.tensor.strides, strict=True)
        for written, size, stride in dims:
            if isinstance(written, ast.Slice):
                if written.upper or written.step:
                    raise TemplateFault(f"a view of {self.text} takes `:` or `start:`")
                written = written.lower or const(0)
            index = _without_effect(self.fold(written, self.scope), "an index")
            kind = kind_of(index)
            if kind.tile and integer(stride) == 0:
                if shrink:
                    continue
                idle.append(index)
            elif integer(stride) != 0:
                thin = thinned(index, idle)
                if kind_of(thin).value != 0 or kind_of(thin).tile:
                    terms.append(offset(thin, stride, self.scope))
            masks = list(self._masks(written))
            self.masks += masks
            if kind.shape and not masks and not (size and ranges.is_below(kind, size)):
                self.unmasked.append(ast.unparse(written))
        result = self.base
        for term in sorted(terms, key=lambda it: kind_of(it).tile):
            result = _plus(result, term)
        for index in idle:
            kind = kind_of(index)
            if not shapes.covers(kind_of(result).shape, kind.shape):
                zeros = ranged(kind.as_tensor, 0, 0).shaped(kind.shape)
                term = call("tl.zeros_like", firm(index) or index)
                result = _plus(result, having(term, zeros))
        return seen_as(result, replace(kind_of(result), tensor=self._view()))

    def _view(self) -> Geometry | None:
        """The tensor that is left where the indices are `:` or `start:`."""
        kept = {i: it for i, it in enumerate(self.indices) if isinstance(it, ast.Slice)}
        sizes = [None if it.lower else self.tensor.sizes[i] for i, it in kept.items()]
        strides = [self.tensor.strides[i] for i in kept]
        return Geometry(tuple(sizes), tuple(strides)) if kept else None

    def _masks(self, index: ast.AST) -> Iterator[ast.expr]:
        """An index called `i` is masked by `i_ok`, broadcast as `i` is."""
        for mask in self._written_masks(index):
            yield self.fold(mask, self.scope)

    def _written_masks(self, index: ast.AST) -> Iterator[ast.expr]:
        match index:
            case ast.Name(i) if self.scope.has_mask(f"{i}_ok"):
                yield name(f"{i}_ok")
            case ast.Subscript(inner, axes):
                for mask in self._written_masks(inner):
                    tile = kind_of(self.fold(mask, self.scope)).tile
                    yield ast.Subscript(mask, axes, ast.Load()) if tile else mask
            case _:
                for child in ast.iter_child_nodes(index):
                    yield from self._written_masks(child)


def _plus(pointer: ast.expr, term: ast.expr) -> ast.expr:
    shape = shapes.broadcast(kind_of(pointer).shape, kind_of(term).shape)
    term = beside(term, kind_of(pointer), Rule.PLAIN)
    return having(ast.BinOp(pointer, ast.Add(), term), kind_of(pointer).shaped(shape))


def _without_effect(node: ast.expr, where: str) -> ast.expr:
    """These may be written twice or not at all."""
    if has_effect(node):
        raise TemplateFault(f"{where} has an effect; assign it to a name first")
    return node


def expand(function: str, node: ast.Call, scope: Scope, fold: Fold) -> ast.expr:
    if function in ("load", "store") and node.args:
        return _transfer(function, node, scope, fold)
    args = [_without_effect(fold(it, scope), f"{function}()") for it in node.args]
    match function, args:
        case "wide", [index]:
            return wide(index, scope)
        case "stride", [pointer, dim] if tensor := kind_of(pointer).tensor:
            return _stride(tensor.strides[value_of(bare(dim))], scope)
        case "inside", [index, size, block]:
            return _inside(index, size, block)
        case "unravel", [index, *sizes]:
            options = {it.arg: value_of(it.value) for it in node.keywords}
            if options in ({}, {"masked": True}):
                return _unravel(index, sizes, bool(options))
    raise TemplateFault(f"wrong arguments in {ast.unparse(node)}", f"{function}(")


def _stride(stride: ast.expr, scope: Scope) -> ast.expr:
    """As a run-time argument would be. A product of sizes can overflow in a kernel."""
    if (
        not scope.in_kernel
        or isinstance(stride, ast.Name)
        and kind_of(stride).is_run_time
    ):
        return stride
    if scope.index_bits == 32 and kind_of(stride).types == {"int32"}:
        return stride
    return scope.on_host("stride", stride)


def _inside(index: ast.expr, size: ast.expr, block: ast.expr) -> ast.expr:
    mask, lanes = compare(index, ast.Lt(), size), kind_of(index).shape or ()
    kind, n = kind_of(mask), kind_of(block)
    whole, extents = kind_of(size), [it for it in lanes if it != 1]
    covered = ranges.divides(n, whole)
    covered = covered and math.prod(it for it in lanes if type(it) is int) <= n.value
    if whole.whole and extents == [text_of(block) or ""]:  # so it is a power of two
        covered |= n.whole and n.high <= whole.multiple & -whole.multiple
    if kind.value is ... and covered:
        kind = ranged(kind.types, 1, 1).shaped(kind.shape)
        return settled(seen_as(mask, kind), kind)
    return mask


def _unravel(index: ast.expr, sizes: list[ast.expr], masked: bool) -> ast.expr:
    """The coordinates of a flat index into `sizes`, the last varying fastest.

    With `masked`, those of an index past the end may be anything.
    """
    parts: list[ast.expr] = []
    is_one = [masked and kind_of(it).value == 1 for it in sizes]
    for i, size in enumerate(sizes):
        part = index
        for inner in reversed(_merged(sizes[i + 1 :])):
            part = binary(part, ast.FloorDiv(), inner)
        part = part if all(is_one[:i]) else binary(part, ast.Mod(), size)
        parts.append(typed(0, "int32") if is_one[i] else part)
    kind = replace(kind_of(const(None)), value=..., parts=tuple(map(kind_of, parts)))
    return having(ast.Tuple(parts, ast.Load()), kind)


def _merged(sizes: list[ast.expr]) -> list[ast.expr]:
    """One divisor if it is a number; dynamic ones stay apart, and cannot overflow."""
    kinds = [kind_of(it) for it in sizes]
    numbers = [it.value for it in kinds if type(it.value) is int and it.value > 0]
    alike = len({it.types for it in kinds}) == 1 and not any(it.tile for it in kinds)
    if alike and len(numbers) == len(sizes) and math.prod(numbers) < 2**31:
        if kinds[0].types <= {"int", "int32"}:
            whole = const(math.prod(numbers))
            return [whole if kinds[0].is_constexpr else firm(whole) or whole]
    return sizes


def _transfer(function: str, node: ast.Call, scope: Scope, fold: Fold) -> ast.expr:
    options = {str(it.arg): fold(it.value, scope) for it in node.keywords}
    shrink = bool(value_of(options.pop("shrink", const(False))))
    target = Access(node.args[0], scope, fold)
    pointer = target.pointer(shrink)
    for index in target.unmasked if "mask" not in options else ():
        problem = (
            f"{index} has no `_ok` mask, and is not known to stay within {target.text}"
        )
        scope.notes.warnings[scope.notes.line, problem] = None

    shape, masks = kind_of(pointer).shape, target.masks
    if value_of(given := options.pop("mask", const(None))) is not None:
        masks.append(given)
    if shrink and shape == ():
        masks = [it for it in masks if not kind_of(it).tile]
    needed = {
        ast.dump(it): it
        for it in masks
        if not kind_of(it).truth
        or has_effect(it)
        or not shapes.covers(shape, kind_of(it).shape)
    }
    options = {"mask": conjunction(needed.values()), **options}
    if function == "load":
        options.setdefault("other", const(0))
    values = [fold(it, scope) for it in node.args[1:]]
    return transfer(function, [pointer, *values], options)
