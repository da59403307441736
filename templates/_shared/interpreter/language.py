"""Makes Triton's interpreter read a kernel as the compiler does.

As shipped, it leaves Python's numbers where the compiler makes tensors, so that they
round down, never overflow and take the other operand's type. It also gives `and`, `or`,
`not`, `min` and `max` Python's meaning, and knows nothing of arguments equal to 1.
"""

import ast
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from ..private_triton import (
    RETURNS_CONSTANTS,
    Method,
    replace,
    seam,
    unspecialized,
    wrap,
)

Handle, SEMANTIC = seam("handle"), seam("semantic")
Lazy = Callable[[], Any]
HERE = "_kernfit_language"  # this module, as kernels see it


def mend_language() -> None:
    shared = vars(seam("module"))  # whose names every kernel gets
    if HERE not in shared:
        shared[HERE] = sys.modules[__name__]
        replace("rewriter", _Rewriter())
        wrap("run", _run)
        wrap("argument", _argument)


class _Unspecialized(int):
    pass


def _run(original: Method, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    kept = unspecialized(kernel)

    def marked(name: str, arg: Any) -> Any:
        return _Unspecialized(arg) if type(arg) is int and name in kept else arg

    named = {name: marked(name, it) for name, it in kwargs.items()}
    return original(kernel, *map(marked, kernel.arg_names, args), **named)


def _argument(original: Method, arg: Any) -> Any:
    if isinstance(arg, bool):
        return _scalar(arg, tl.int1)
    if isinstance(arg, float):
        return _scalar(arg, tl.float32)
    if type(arg) is int and arg == 1:
        return 1
    if isinstance(arg, int) and arg < 2**63:
        return _scalar(arg, tl.int32 if -(2**31) <= arg < 2**31 else tl.int64)
    return original(arg)


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(Handle(np.array([value], _numpy_dtype(dtype)), dtype), dtype)


_numpy_dtype = functools.cache(seam("numpy dtype"))


def stored(value: Any) -> Any:
    """What a variable holds once it is assigned this."""
    if type(value) is tl.tensor:
        return value
    if isinstance(value, tl.constexpr):
        return stored(value.value)
    if isinstance(value, int | float):
        return SEMANTIC.to_tensor(value)
    if type(value) in (tuple, list, tl.tuple):
        return tuple(map(stored, value))
    return value


def counted(
    arg1: Any, arg2: Any = None, step: Any = None, **hints: Any
) -> Iterator[Any]:
    """The values of a loop's variable. The parameters are `tl.range`'s."""
    given = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = stored((*given, 1 if step is None else step))
    dtype = functools.reduce(SEMANTIC.integer_promote_impl, [it.dtype for it in bounds])
    start, stop, stride = (it.to(dtype).__index__() for it in bounds)
    if stride < 0 and type(step) is tl.tensor:  # compiled as if it were positive
        if start < stop:
            raise ValueError("a loop's step is negative, and not a constant")
        return
    for it in range(start, stop, stride):
        yield _scalar(it, dtype)


def chosen(test: Any, body: Lazy, orelse: Lazy) -> Any:
    value = body() if test else orelse()
    return stored(value) if type(test) is tl.tensor else value


def joined(decisive: bool, *operands: Lazy) -> Any:
    """`or` if True decides it, else `and`. Only a constant cuts it short."""
    tensors = []
    for operand in operands:
        value = operand()
        if type(value) is tl.tensor:
            tensors.append(value)
        elif bool(value) is decisive:
            return value
    join = SEMANTIC.logical_or if decisive else SEMANTIC.logical_and
    return functools.reduce(join, tensors) if tensors else value


def negated(value: Any) -> Any:
    return SEMANTIC.not_(value) if type(value) is tl.tensor else not value


def extreme(function: Method, *args: Any, **kwargs: Any) -> Any:
    if function in (min, max) and any(type(it) is tl.tensor for it in args):
        return functools.reduce(tl.minimum if function is min else tl.maximum, args)
    return function(*args, **kwargs)


def _call(function: Method, *args: ast.expr) -> ast.Call:
    here = ast.Name(HERE, ast.Load())
    return ast.Call(ast.Attribute(here, function.__name__, ast.Load()), [*args], [])


def _lazy(node: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


class _Rewriter(ast.NodeTransformer):
    """Routes a function's syntax through the functions above."""

    def visit(self, node: ast.AST) -> Any:
        return ast.copy_location(self._rewritten(self.generic_visit(node)), node)

    def _rewritten(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.FunctionDef():
                returns = [it for it in ast.walk(node) if isinstance(it, ast.Return)]
                if len(returns) > 1 or not RETURNS_CONSTANTS:
                    for it in returns:
                        it.value = it.value and _call(stored, it.value)
            case ast.Assign(_, value):
                node.value = _call(stored, value)
            case ast.AnnAssign(_, kind, ast.expr() as value):
                if not ast.unparse(kind).endswith("constexpr"):
                    node.value = _call(stored, value)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                result = ast.BinOp(ast.Name(name, ast.Load()), op, value)
                return ast.Assign([target], _call(stored, result))
            case ast.For(
                _, ast.Call(ast.Name("range") | ast.Attribute(_, "range")) as call
            ):
                call.func = _call(counted).func
            case ast.While(ast.Call(ast.Attribute(_, "condition"), [test])):
                node.test = test
            case ast.IfExp(test, body, orelse):
                return _call(chosen, test, _lazy(body), _lazy(orelse))
            case ast.BoolOp(op, values):
                decisive = ast.Constant(isinstance(op, ast.Or))
                return _call(joined, decisive, *map(_lazy, values))
            case ast.Compare(first, ops, rest) if len(ops) > 1:
                pairs = zip([first, *rest], ops, rest, strict=False)
                links = [_lazy(ast.Compare(a, [op], [b])) for a, op, b in pairs]
                return _call(joined, ast.Constant(False), *links)
            case ast.UnaryOp(ast.Not(), operand):
                return _call(negated, operand)
            case ast.Call(ast.Name("min" | "max")):
                node.func, node.args = _call(extreme).func, [node.func, *node.args]
        return node
