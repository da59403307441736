"""The kinds that the functions of `triton.language` give.

One that is not here gives anything, and counts as an effect.
"""

import ast
from dataclasses import replace

from kernfit.specialize.kinds import dtypes, shapes
from kernfit.specialize.kinds.dtypes import FLOATS, RUN_TIME, only
from kernfit.specialize.kinds.kind import UNKNOWN, Kind, general, ranged, stored
from kernfit.specialize.kinds.shapes import Extent, Shape
from kernfit.specialize.kinds.spelling import kind_of, text_of
from kernfit.specialize.nodes import ElementType

Options = dict[str | None, ast.expr]

OF_FLOATS = (
    """ceil clamp cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sigmoid sin
softmax sqrt sqrt_rn""".split()
)
SAME_NUMBERS = "flip sort multiple_of max_contiguous max_constancy".split()
REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "xor_sum"}
OTHERS = (
    """add cat cdiv dot_scaled histogram interleave mul pointer_type rand randint randn
range ravel reduce static_range sub swizzle2d topk view""".split()
)


def extent(node: ast.expr) -> Extent:
    value = kind_of(node).value
    return value if type(value) is int else text_of(node)


def shape_of(arguments: list[ast.expr]) -> Shape:
    """One list or tuple, or the extents one by one."""
    if len(arguments) == 1 and (parts := kind_of(arguments[0]).parts) is not None:
        if isinstance(arguments[0], ast.List | ast.Tuple):
            return tuple(map(extent, arguments[0].elts))
        return tuple(it.value if type(it.value) is int else it.text for it in parts)
    known = arguments and all(kind_of(it).whole for it in arguments)
    return tuple(map(extent, arguments)) if known else None


def element(dtype: ast.expr) -> Kind:
    """A scalar of this dtype."""
    return replace(ranged(kind_of(dtype).holds & RUN_TIME), dtype=text_of(dtype))


def result(function: str, args: list[ast.expr], options: Options) -> Kind | None:
    """Of a function without effects."""
    first = stored(kind_of(args[0])) if args else Kind(True, types=RUN_TIME)
    first = replace(first, tensor=None, constexpr=None)
    everything = shapes.broadcast(*(kind_of(it).shape for it in args))
    match function, args:
        case "arange", [start, stop]:
            a, b = kind_of(start), kind_of(stop)
            kind = ranged(only("int32"), a.low, b.high - 1)
            if a.value == 0:
                return replace(kind, below=b.monomial).shaped((extent(stop),))
            known = type(a.value) is type(b.value) is int
            return kind.shaped((b.value - a.value if known else None,))
        case "zeros" | "full", [shape, *rest] if rest or "dtype" in options:
            kind = element(options.get("dtype") or rest[-1])
            if function == "zeros" and kind.whole:
                kind = ranged(kind.types, 0, 0)
            return kind.shaped(shape_of([shape]))
        case "zeros_like", [_]:
            kind = replace(ranged(first.types, 0, 0), dtype=first.dtype)
            return kind.shaped(first.shape)
        case "num_programs", _:
            return ranged(only("int32"), 1)
        case "dot", [_, b, *_]:
            return _dot(first, kind_of(b), options)
        case "abs", [_]:
            return general(first)
        case "umulhi", [_, b]:
            return ranged(first.types | kind_of(b).as_tensor).shaped(everything)
        case "cumsum" | "cumprod", _:
            return ranged(_summed(first, options) | {"float32"}).shaped(first.shape)
        case "associative_scan", _:
            return general(first)
        case _, _ if function in OF_FLOATS:
            exact = len(args) == 1 and first.types <= {"float32", "float64"}
            return Kind(types=first.types if exact else FLOATS).shaped(everything)
        case _, _ if function in SAME_NUMBERS:
            return first
        case _, [_, *rest] if function in REDUCTIONS:
            return _reduced(function, first, rest, options)
        case _, _ if function in OTHERS:
            return Kind(True, inputs=first.inputs)
    return _rearranged(function, first, args[1:], options)


def of_effect(function: str, args: list[ast.expr]) -> Kind:
    """Of a function that `result` does not know. Assembly has its operands' shape."""
    match function, args:
        case "inline_asm_elementwise", [_, _, ast.List([_, *_] as operands), dtype, *_]:
            if isinstance(kind_of(dtype).value, ElementType):
                shape = shapes.broadcast(*(kind_of(it).shape for it in operands))
                return UNKNOWN.shaped(shape)
    return UNKNOWN


def _dot(a: Kind, b: Kind, options: Options) -> Kind:
    usual = a.types <= FLOATS - {"float64"} and "out_dtype" not in options
    types = only("float32") if usual else FLOATS | {"int32"}
    if not a.shape or not b.shape:
        return Kind(True, types=types)
    return ranged(types).shaped((*a.shape[:-1], b.shape[-1]))


def _summed(kind: Kind, options: Options) -> dtypes.Types:
    if dtype := options.get("dtype"):
        return element(dtype).types
    narrow = {it for it in kind.types if dtypes.BITS.get(it, 32) < 32}
    wide = {"int32" if dtypes.is_signed(it) else "uint32" for it in narrow}
    return kind.types - narrow | wide


def _reduced(function: str, kind: Kind, rest: list[ast.expr], options: Options) -> Kind:
    if len(rest) > 1 or options.keys() - {"axis", "keep_dims", "dtype"}:
        return Kind(True)
    types = _summed(kind, options) if function == "sum" else kind.types
    if function in ("max", "min") and not types <= {"int32", "int64", "float32"}:
        types |= {"int32", "uint32", "float32"}
    scalar = ranged(only("int32") if function.startswith("arg") else types)
    given = rest[0] if rest else options.get("axis")
    axis = kind_of(given).value if given else None
    keep = kind_of(options["keep_dims"]).value if "keep_dims" in options else False
    if axis is None and keep is False:
        return scalar
    if not kind.shape or axis is ... or keep is ...:
        return scalar.shaped(None)
    gone = range(len(kind.shape)) if axis is None else [axis % len(kind.shape)]
    dims = [
        1 if i in gone else it
        for i, it in enumerate(kind.shape)
        if keep or i not in gone
    ]
    return scalar.shaped(tuple(dims))


def _rearranged(
    function: str, kind: Kind, rest: list[ast.expr], options: Options
) -> Kind | None:
    """These keep the numbers, and move them."""
    shape = kind.shape
    match function:
        case "reshape" | "broadcast_to":
            return kind.shaped(shape_of(rest))
        case "trans" if not rest and not options:
            return kind.shaped(shape[::-1] if shape and len(shape) == 2 else None)
        case "trans" | "permute":
            order = [it for it in shape_of(rest) or () if isinstance(it, int)]
            known = shape and sorted(order) == list(range(len(shape)))
            return kind.shaped(
                tuple(shape[i] for i in order) if shape and known else None
            )
        case "expand_dims":
            return kind.shaped(None)
        case "gather":
            return kind.shaped(kind_of(rest[0]).shape if rest else None)
        case "join":
            others = [kind_of(it) for it in rest] or [Kind(True)]
            both = shapes.broadcast(shape, others[0].shape)
            joined = replace(general(kind), inputs=kind.inputs | others[0].inputs)
            return joined.shaped(None if both is None else (*both, 2))
        case "split":
            half = kind.shaped(shape and shape[:-1])
            return Kind(types=only(dtypes.OTHER), parts=(half, half))
    return None
