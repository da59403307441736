"""Evaluates as much of an expression as the variant allows."""

import ast
from dataclasses import replace

from kernfit.specialize import access, algebra, calls, memory
from kernfit.specialize.kinds import dtypes, language
from kernfit.specialize.kinds.dtypes import CONSTEXPR, OTHER, only
from kernfit.specialize.kinds.kind import (
    UNKNOWN,
    Geometry,
    Kind,
    either,
    ranged,
    stored,
)
from kernfit.specialize.kinds.shapes import Extent
from kernfit.specialize.kinds.spelling import (
    bare,
    firm,
    having,
    kind_of,
    loosened,
    plain,
    seen_as,
    settled,
    steady,
)
from kernfit.specialize.nodes import (
    ElementType,
    TemplateFault,
    call,
    callee,
    const,
    effective,
    has_effect,
    is_const,
    literal,
    name,
    rebuilt,
    same,
    value_of,
)
from kernfit.specialize.scope import Scope
from kernfit.templates._shared.arithmetic import ITEMSIZES

DTYPES = dtypes.INTEGERS | dtypes.FLOATS
BINDING = ast.Lambda | ast.NamedExpr | ast.comprehension


def fold(node: ast.expr, scope: Scope) -> ast.expr:
    """A simpler expression of the same value, type and shape. `node` is left as it is."""
    match node:
        case ast.Constant(str(text)):
            return literal(text)  # as a flag of that value reaches the kernel
        case ast.Constant():
            return node
        case ast.Name(identifier):
            if (found := scope.lookup(identifier)) is not None:
                return found
            # A loop sets it further on, or it is no operand of this function.
            if identifier in scope.own or identifier in scope.notes.declared:
                return ast.copy_location(name(identifier + scope.mark), node)
            return literal(identifier) if identifier in ITEMSIZES else node
        case ast.Attribute(ast.Name("tl"), attribute):
            return const(ElementType(attribute)) if attribute in DTYPES else node
        case ast.Attribute(value, attribute):
            return _attribute(fold(value, scope), attribute)
        case ast.BinOp(left, op, right):
            return algebra.binary(fold(left, scope), op, fold(right, scope))
        case ast.UnaryOp(op, operand):
            return algebra.unary(op, fold(operand, scope))
        case ast.BoolOp(op, values):
            return algebra.logic(op, (fold(it, scope) for it in values))
        case ast.Compare(left, [op], [right]):
            return algebra.compare(fold(left, scope), op, fold(right, scope))
        case ast.IfExp():
            return _choice(node, scope)
        case ast.Subscript(value, index):
            if kind_of(inner := fold(value, scope)).tensor:
                return access.Access(node, scope, fold).pointer()
            return _subscript(inner, fold(index, scope))
        case ast.Call():
            return scope.resolve(node, scope) or _call(node, scope)
    if any(isinstance(it, BINDING) for it in [node, *ast.iter_child_nodes(node)]):
        raise TemplateFault(f"templates cannot hold this: {ast.unparse(node)}")
    result = rebuilt(node, lambda it: fold(it, scope))
    if isinstance(result, ast.Tuple | ast.List):
        spread = any(isinstance(it, ast.Starred) for it in result.elts)
        parts = None if spread else tuple(map(kind_of, result.elts))
        return having(result, Kind(types=only(OTHER), parts=parts))
    return having(
        result, ranged(only("bool")) if type(node) is ast.Compare else UNKNOWN
    )


def condition(test: ast.expr) -> ast.expr:
    """For where only its truth counts. A branch on a constexpr is not even compiled."""
    match test:
        case ast.Name():
            return kind_of(test).constexpr or test
        case ast.UnaryOp(ast.Not() as op, inner) if not kind_of(test).tile:
            return algebra.unary(op, condition(inner))
        case ast.BoolOp(op, values) if not kind_of(test).tile and not has_effect(test):
            return algebra.logic(op, (bare(it) or condition(it) for it in values))
    return test


def _choice(node: ast.IfExp, scope: Scope) -> ast.expr:
    """On a run-time test, Triton makes tensors of both sides."""
    test = fold(node.test, scope)
    known = kind_of(test)

    def alone(side: ast.expr) -> ast.expr | None:
        if has_effect(test) or known.is_constexpr or kind_of(side).is_run_time:
            return None if has_effect(test) else side
        return firm(side) if known.is_run_time else None

    if known.truth is not None:
        if chosen := alone(fold(node.body if known.truth else node.orelse, scope)):
            return chosen
    body, other = fold(node.body, scope), fold(node.orelse, scope)
    a, b = kind_of(body), kind_of(other)
    if same(body, other) and a.tensor == b.tensor and (chosen := alone(body)):
        return chosen
    kind = either(a, b)
    if not known.is_constexpr:
        if kind.types & dtypes.NUMBERS or kind.as_one:
            test = steady(test)
        kind = stored(kind) if known.is_run_time else either(kind, stored(kind))
    if known.is_run_time and not kind_of(test).as_one:
        body, other = plain(body), plain(other)
    if a.is_run_time and b.is_run_time and not (is_const(body) or is_const(other)):
        test = condition(test)
    if a.tensor and b.tensor and len(a.tensor.sizes) == len(b.tensor.sizes):
        if not kind.tensor and not has_effect(test):
            kind = replace(kind, tensor=_one_of(test, a.tensor, b.tensor, scope))
    return settled(ast.IfExp(test, body, other), kind)


def _one_of(test: ast.expr, a: Geometry, b: Geometry, scope: Scope) -> Geometry:
    def stride(x: ast.expr, y: ast.expr) -> ast.expr:
        if same(x, y):
            return x
        x, y = access.held(x, scope), access.held(y, scope)
        return having(ast.IfExp(test, x, y), either(kind_of(x), kind_of(y)))

    sizes = (x if x == y else None for x, y in zip(a.sizes, b.sizes, strict=True))
    return Geometry(tuple(sizes), tuple(map(stride, a.strides, b.strides)))


def _attribute(value: ast.expr, attribute: str) -> ast.expr:
    own, kind = kind_of(value), UNKNOWN
    if attribute == "T" and own.tensor:
        sizes, strides = own.tensor.sizes, own.tensor.strides
        swapped = Geometry(
            (*sizes[:-2], sizes[-1], sizes[-2]),
            (*strides[:-2], strides[-1], strides[-2]),
        )
        return seen_as(value, replace(own, tensor=swapped))
    if attribute == "T":
        kind = language.result("trans", [value], {}) or kind
    elif attribute == "dtype" and own.is_run_time and dtypes.POINTER not in own.types:
        kind = Kind(types=only(OTHER), holds=own.types, text=own.dtype)
    elif attribute == "shape" and own.shape is not None:
        kind = Kind(types=only(OTHER), parts=tuple(map(_extent, own.shape)))
    elif attribute in ("dtype", "shape") or own.is_constexpr:
        kind = Kind(types=CONSTEXPR)
    return having(ast.Attribute(steady(value), attribute, ast.Load()), kind)


def _extent(extent: Extent) -> Kind:
    if isinstance(extent, int):
        return kind_of(const(extent))
    return replace(ranged(only("int"), 1), text=extent)


def _subscript(value: ast.expr, index: ast.expr) -> ast.expr:
    own, index = kind_of(value), loosened(index) or index
    node = ast.Subscript(steady(value), index, ast.Load())
    if own.parts is not None and type(i := value_of(index)) is int:
        if isinstance(value, ast.Tuple | ast.List) and not has_effect(value):
            return value.elts[i]
        return settled(node, own.parts[i])
    axes = index.elts if isinstance(index, ast.Tuple) else [index]
    if all(isinstance(it, ast.Slice) or value_of(it) is None for it in axes):
        if own.types <= dtypes.NUMBERS:  # a mask or an index, the same in every lane
            return value
        if own.is_run_time:
            shape = list(own.shape or ())
            for axis in (i for i, it in enumerate(axes) if is_const(it)):
                shape.insert(axis, 1)
            kind = replace(own, as_one=None, constexpr=None)
            return having(
                node, kind.shaped(None if own.shape is None else tuple(shape))
            )
    return having(node, UNKNOWN)


def _call(node: ast.Call, scope: Scope) -> ast.expr:
    function = callee(node)
    if function in access.HELPERS:
        return access.expand(function, node, scope, fold)
    args = [fold(it, scope) for it in node.args]
    options = {str(it.arg): fold(it.value, scope) for it in node.keywords}
    match function, args:
        case "known", [fact]:
            return const(bool(kind_of(fact).truth))
        case "ceiling", [size]:
            return size if (n := scope.ceiling(size)) is None else const(n)
        case _, [_, *_] if function in calls.PURE and not options:
            return calls.pure(function, args, scope.in_kernel)
        case "range", _:
            return having(call("range", *map(plain, args)), UNKNOWN)
    match node.func:
        case ast.Attribute(
            ast.Name("tl") | ast.Attribute(ast.Name("tl"), "math"), short
        ):
            return _triton(short, node.func, args, options, scope)
        case ast.Attribute(value, short):
            owner = fold(value, scope)
            if short in ("to", "cast") and len(args) == 1:
                return calls.cast(owner, args[0], True, **options)
            if kind_of(owner).is_run_time:
                target = ast.Attribute(ast.Name("tl", ast.Load()), short, ast.Load())
                if short != "item":
                    return _triton(short, target, [owner, *args], options, scope)
    result = call("_", *args, **options)
    result.func = fold(node.func, scope)
    if function.startswith("gl.") and function.endswith("Layout"):
        return having(result, Kind(types=only(OTHER)))
    if function == "gl.arange":  # whose layout changes no value
        return having(result, language.result("arange", args[:2], {}) or UNKNOWN)
    return having(
        effective(result) if scope.in_kernel or function == "print" else result, UNKNOWN
    )


def _triton(
    function: str,
    target: ast.expr,
    args: list[ast.expr],
    options: dict[str, ast.expr],
    scope: Scope,
) -> ast.expr:
    """A function of `triton.language`. Their optional arguments default to None."""
    options = {key: it for key, it in options.items() if value_of(it) is not None}
    if function == "cast" and "dtype" in options:
        args = [*args, options.pop("dtype")]
    match function, args:
        case _, [_, *_] if memory.is_transfer(function):
            return memory.transfer(function, args, options)
        case "cast", [value, dtype]:
            return calls.cast(value, dtype, False, **options)
        case "where", [test, a, b]:
            return calls.where(test, a, b)
        case "minimum" | "maximum", [a, b] if not options:
            return calls.extreme(f"tl.{function}", a, b)
        case "cdiv", [a, b]:
            return calls.cdiv(a, b, True)
        case "program_id", _:
            return _program(
                ast.Call(target, args, call("_", **options).keywords), scope
            )
        case "dot", [a, b, ast.Constant(None)]:
            args = [a, b]
    # What follows the first argument is a tensor, a number that becomes one, or a constexpr.
    tight = function in ("arange", "static_range", "zeros", "full")
    for i, it in enumerate(args):
        is_list = (
            isinstance(it, ast.List | ast.Tuple) and function != "associative_scan"
        )
        if is_list or tight and (i == 0 or function != "full"):
            args[i] = loosened(it) or it
        elif function in ("add", "sub", "mul", "clamp", "fdiv", "fma", "umulhi"):
            args[i] = steady(it)
        else:
            args[i] = plain(it) if i or function == "range" else steady(it)
    options = {key: plain(it) for key, it in options.items()}
    result = ast.Call(target, args, [ast.keyword(*it) for it in options.items()])
    kind = language.result(function, args, dict(options.items()))
    if kind is None:
        return having(effective(result), language.of_effect(function, args))
    return having(result, kind)


def _program(node: ast.Call, scope: Scope) -> ast.expr:
    """The grid has one axis."""
    axis, *_ = *node.args, *(it.value for it in node.keywords), None
    kind = ranged(only("int32"), 0, 2**31 - 2)
    if value_of(axis) == 0 and scope.grid.whole:
        kind = ranged(kind.types, 0, max(1, min(kind.high, scope.grid.high - 1)))
        kind = replace(kind, below=scope.grid.monomial)
    return having(node, kind)
