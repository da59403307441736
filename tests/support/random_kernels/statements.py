"""Random statements on values. Each gives lines, and notes its names in the scope."""

from .expressions import LITERALS, call, exact, expand, value
from .grammar import KINDS
from .scope import ROW, SCALAR, SHAPES, Value

NATURAL = {"int": "tl.int32", "float": "tl.float32", "bool": "tl.int1"}


def observed(scope, text):
    return [] if scope.pure else [f'tl.device_print("{scope.fresh("o")}", {text})']


def some_value(scope):
    return Value(scope.pick([*KINDS, "int", "int", "float"]), scope.pick([0, *SHAPES]))


def observe(scope):
    return observed(scope, value(scope, "any", some_value(scope).shape, 2))


def define(scope, name=None):
    kind, shape, _ = some_value(scope)
    if kind in NATURAL and shape == SCALAR and scope.chance(0.4):
        text = expand(scope, f"${kind.upper()}")
    else:
        text = value(scope, kind, shape, 2)
    name = name or scope.fresh("v")
    scope.values[name] = Value(kind, shape)
    return [f"{name} = {text}", *observed(scope, name) * scope.chance(0.4)]


def unpack(scope):
    names = [scope.fresh("v") for _ in range(scope.pick([2, 2, 3]))]
    shape = scope.pick([SCALAR, SCALAR, ROW])
    if scope.chance(0.3):
        parts = [scope.pick(["$INT", "$int"]) for _ in names]
        text, shape = expand(scope, ", ".join(parts), SCALAR, 1), SCALAR
    else:
        extents = [scope.pick(["$size", "$size", "$POSITIVE"]) for _ in names]
        text = f"unravel($int, {', '.join(extents)})"
        text = expand(scope.inner(pure=True), text, shape, 1)
    scope.values |= dict.fromkeys(names, Value("int", shape))
    return [f"{', '.join(names)} = {text}", *observed(scope, scope.pick(names))]


def constant(scope):
    if not scope.depth:  # a loop that is unrolled would define it twice
        name = scope.fresh("C")
        text = expand(scope, "($SIGNED - $int_constant) $divide $POSITIVE")
        scope.constants[name] = "int"
        return [f"{name}: tl.constexpr = {text}"]


def variable(scope):
    """One that keeps its type, as a branch or a loop needs."""
    name, (kind, shape, _) = scope.fresh("a"), some_value(scope)
    if kind in NATURAL and shape == SCALAR:
        dtype, text = NATURAL[kind], expand(scope, LITERALS[kind])
    else:
        dtype = exact(scope, kind)
        text = f"{value(scope, kind, shape, 1)}.to({dtype})"
    scope.values[name] = Value(kind, shape, dtype)
    return [f"{name} = {text}"]


def update(scope, name=None):
    if name := name or scope.pick(k for k, it in scope.values.items() if it.dtype):
        kind, shape, dtype = scope.values[name]
        op = "$bits" if kind == "bool" else "$ring"
        forms = [f"= ${kind}.to({dtype})", f"= ({name} {op} ${kind}?).to({dtype})"]
        forms += [f"{op}= {'$TRUTH' if kind == 'bool' else '$DIGIT'}"]
        if shape == SCALAR and dtype == NATURAL.get(kind):
            forms += [f"= {LITERALS[kind]}"] * 2 + ["= $size"] * (kind == "int")
        return [f"{name} {expand(scope, scope.pick(forms), shape, 1)}"]


def use_helper(scope):
    usable = [k for k, it in scope.helpers.items() if it.pure or not scope.pure]
    if helper := scope.pick(usable):
        text, results = call(scope, helper, 1), scope.helpers[helper].results
        if not results or scope.chance(0.15):
            return [text]
        names = [scope.fresh("v") for _ in results]
        scope.values |= {
            k: it for k, it in zip(names, results, strict=True) if it.kind in KINDS
        }
        seen = observed(scope, scope.pick(names)) * scope.chance(0.7)
        return [f"{', '.join(names)} = {text}", *seen]
