"""Random expressions: the grammar's, and those that need a scope."""

import re

from .grammar import SCALARS, TYPES, VALUES, WORDS
from .scope import EXTENTS, ROW, SCALAR, TILE, Bound, Value

LITERALS = {"int": "$SIGNED", "float": "$REAL", "bool": "$TRUTH"}


def expand(scope, text, shape=SCALAR, depth=2):
    """`text` with its `$` rules filled in."""

    def fill(match):
        name, mark = match.groups()
        if name in VALUES:
            shapes = {"": shape, "!": SCALAR, "?": scope.random.randint(0, shape)}
            return value(scope, name, shapes[mark], depth)
        if name == "size":
            return scope.pick(scope.sizes)
        if name == "NAMED" and depth >= 0 and scope.chance(0.3):
            if text := _result(scope, "parameter", SCALAR, -1):
                return text
        if name.endswith("_constant"):
            kinds = name.removesuffix("_constant").split("_or_")
            found = scope.pick(k for k, it in scope.constants.items() if it in kinds)
            return found or expand(scope, LITERALS[kinds[0]])
        return expand(scope, scope.pick(WORDS[name]), shape, depth)

    return re.sub(r"\$(\w+)([?!]?)", fill, text)


def value(scope, kind, shape, depth):
    if kind == "any":
        extra = SCALARS[kind] if shape == SCALAR else []
        return expand(scope, scope.pick(VALUES[kind] + extra), shape, depth)
    if depth <= 0 or scope.chance(0.2):
        return _leaf(scope, kind, shape)
    if scope.chance(0.3):
        special = scope.pick([_load, _load, _result, _result, _reshaped, _addressing])
        if text := special(scope, kind, shape, depth - 1):
            return text
    table = SCALARS if shape == SCALAR and scope.chance(0.35) else VALUES
    return expand(scope, scope.pick(table[kind]), shape, depth - 1)


def _leaf(scope, kind, shape):
    named = [k for k, it in scope.values.items() if it[:2] == (kind, shape)]
    if named and scope.chance(0.85):
        return scope.pick(named + named[-3:])
    if kind in ("small", "uint") or kind == "float" and scope.chance(0.5):
        return expand(scope, f"($int * 37 - 5).to(${kind}_type)", shape, 0)
    if scope.chance(0.15) and shape != SCALAR:
        fill = LITERALS[kind]
        return expand(scope, f"tl.full({EXTENTS[shape]}, {fill}, ${kind}_type)")
    if kind == "bool":
        text = "$edge" if shape == SCALAR else "($int $compare $size)"
        return expand(scope, text, shape, 0)
    if kind == "float":
        return _load(scope, kind, shape, 0) or expand(scope, "($int / 4)", shape, 0)
    lanes = ["$size", "tl.arange(0, BLOCK)", "(tl.arange(0, 2)[:, None] - $int)"]
    return expand(scope, lanes[shape], ROW, 0)


def _reshaped(scope, kind, shape, depth):
    if shape == TILE:
        return f"tl.broadcast_to({value(scope, kind, ROW, depth)}[None, :], 2, BLOCK)"
    if kind in ("int", "float", "uint"):
        return f"tl.sum({value(scope, kind, shape + 1, depth)}, 0)"


def _load(scope, kind, shape, depth):
    name = scope.pick(k for k, it in scope.tensors.items() if it.kind == kind)
    if name and (place := element(scope, name, shape, depth)):
        options = scope.pick(["", "", "", ", other=$SIGNED", ", mask=$bool?"])
        options += ", other=$SIGNED" * ("mask" in options and scope.chance(0.5))
        return f"load({place}{expand(scope.inner(pure=True), options, shape, depth)})"


def _result(scope, kind, shape, depth):
    fitting = [
        name
        for name, it in scope.helpers.items()
        if [each[:2] for each in it.results] == [(kind, shape)]
        and (it.pure or not scope.pure)
    ]
    return fitting and call(scope, scope.pick(fitting), depth)


def _addressing(scope, kind, shape, depth):
    """Pointers and strides. A stride counts only times an index, as a size may be 1."""
    name, tensor = scope.pick(scope.tensors.items())
    if shape != SCALAR:
        return None
    place = element(scope, name, SCALAR, depth, masks=False)
    if kind == "int" and tensor.dtype == "int32" and tensor.writable and not scope.pure:
        return atomic(scope, place)
    if kind == "int":
        dim = scope.random.randrange(len(tensor.bounds))
        step = index(scope, tensor.bounds[dim], SCALAR, depth, masks=False)
        return f"tl.cast(stride({name}, {dim}) * {step}, tl.int32)"
    return kind == tensor.kind and f"tl.load({place})"


def atomic(scope, place):
    operation = scope.pick(["add", "add", "max", "xchg"])
    amount = expand(scope.inner(pure=True), "$int.to(tl.int32)", SCALAR, 1)
    return f"tl.atomic_{operation}({place}, {amount})"


def index(scope, bound, shape, depth, masks=True):
    """In bounds, or masked."""
    named = [
        name
        for name, it in scope.indices.items()
        if it[:2] == (bound, shape) and (masks or not it.masked)
    ]
    if named and scope.chance(0.8):
        return scope.pick(named)
    if not scope.sees(bound):
        return "0" if shape == SCALAR else "(tl.arange(0, BLOCK) * 0)"
    forms = [f"(($int & 63) % {bound})"] * 2
    forms += ["0", f"({bound} - 1)"] * (shape == SCALAR)
    return expand(scope.inner(pure=True), scope.pick(forms), shape, min(depth, 1))


def element(scope, name, shape, depth, masks=True):
    bounds = scope.tensors[name].bounds
    if shape == TILE:
        if len(bounds) < 2 or not scope.sees(bounds[0]):
            return None
        pair = scope.pick(
            k for k, it in scope.indices.items() if it[:2] == (bounds[0], TILE)
        )
        first = pair or f"(tl.arange(0, 2) % {bounds[0]})"
        return (
            f"{name}[{first}[:, None], {index(scope, bounds[1], ROW, depth)}[None, :]]"
        )
    shapes = [scope.pick([SCALAR, SCALAR, shape]) for _ in bounds]
    shapes[scope.pick([-1, -1, 0])] = shape
    parts = [index(scope, *it, depth, masks) for it in zip(bounds, shapes, strict=True)]
    widths = ["{}", "{}", "wide({})", "{}.to(tl.int8)"]
    parts = [scope.pick(widths).format(it) if it[:2] == "((" else it for it in parts]
    return f"{name}[{', '.join(parts)}]"


def call(scope, name, depth):
    arguments, by_name = [], False
    for parameter, it in scope.helpers[name].parameters.items():
        if isinstance(it, Value):
            text = value(scope, it.kind, it.shape, depth)
        elif isinstance(it, Bound):
            text = index(scope, it, SCALAR, depth, masks=False)
        elif scope.chance(0.4):
            by_name = True
            continue
        else:
            text = expand(scope, scope.pick(["$INT", "$size"]), SCALAR, depth - 1)
        by_name |= scope.chance(0.15)
        arguments.append(f"{parameter}={text}" if by_name else text)
    return f"{name}({', '.join(arguments)})"


def exact(scope, kind):
    return scope.pick(TYPES[kind])
