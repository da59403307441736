"""What is known at one point of a function."""

import ast
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from kernfit.specialize.algebra import factors
from kernfit.specialize.nodes import callee, integer, is_const, literal, same, value_of
from kernfit.templates._shared.assumptions import AtMost, MultipleOf

FLOAT32, INT64 = literal("float32"), literal("int64")


@dataclass(frozen=True)
class TensorRef:
    """A pointer that can be subscripted."""

    pointer: str
    sizes: tuple[ast.expr, ...]
    strides: tuple[ast.expr, ...]
    dtype: ast.expr | None


@dataclass(frozen=True)
class Kind:
    """Of a value: whether it may be a tile, and its dtype if that is certain."""

    tile: bool = False
    dtype: ast.expr | None = None


@dataclass
class Scope:
    """`bound` replaces names. `resolve` gets the first look at each call."""

    bound: dict[str, ast.expr]
    tensors: dict[str, TensorRef]
    limits: Mapping[str, MultipleOf | AtMost]
    index_bits: int
    kinds: dict[str, Kind] = field(default_factory=dict)
    in_kernel: bool = False
    resolve: Callable[[ast.Call, "Scope"], ast.expr | None] = lambda *_: None

    def fork(self) -> "Scope":
        return replace(
            self,
            bound=dict(self.bound),
            tensors=dict(self.tensors),
            kinds=dict(self.kinds),
        )

    def forget(self, names: Iterable[str]) -> None:
        """These names change, so neither they nor their aliases stand for anything."""
        changed = set(names)
        for key, value in list(self.bound.items()):
            if key in changed or (isinstance(value, ast.Name) and value.id in changed):
                del self.bound[key]

    def join(self, a: "Scope", b: "Scope") -> None:
        """Keep what holds after either branch."""
        self.bound = {k: v for k, v in a.bound.items() if same(v, b.bound.get(k))}
        self.tensors = a.tensors | b.tensors
        self.kinds = a.kinds | b.kinds
        for key in a.kinds.keys() & b.kinds.keys():
            self.kinds[key] = _either(a.kinds[key], b.kinds[key])

    def divisor(self, node: ast.expr) -> int:
        """A number that certainly divides this one."""
        variables, n = factors(node)
        for it in variables:
            if isinstance(limit := self.limits.get(getattr(it, "id", "")), MultipleOf):
                n *= limit.n
        return n

    def ceiling(self, node: ast.expr) -> int | None:
        limit = self.limits.get(getattr(node, "id", ""))
        return limit.n if isinstance(limit, AtMost) else integer(node)

    def bounds(self, node: ast.expr) -> tuple[int, float] | None:
        """The least and the most that a size can be, if the variant limits it."""
        limit = self.limits.get(getattr(node, "id", ""))
        if isinstance(limit, MultipleOf):
            return limit.n, math.inf
        return None if limit is None else (0, limit.n)

    def kind(self, node: ast.expr) -> Kind:
        match node:
            case ast.Name(identifier):
                return self.kinds.get(identifier, Kind())
            case ast.Subscript(value):
                return Kind(True, self.kind(value).dtype)
            case ast.UnaryOp(ast.USub(), value):
                return self.kind(value)
            case ast.IfExp(_, a, b):
                return _either(self.kind(a), self.kind(b))
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.Call():
                return self._call(node)
        parts = [it for it in ast.iter_child_nodes(node) if isinstance(it, ast.expr)]
        return Kind(any(self.kind(it).tile for it in parts))

    def _arithmetic(self, node: ast.BinOp) -> Kind:
        a, b = self.kind(node.left), self.kind(node.right)
        tile = a.tile or b.tile
        if same(a.dtype, FLOAT32) or same(b.dtype, FLOAT32):
            other = b.dtype if same(a.dtype, FLOAT32) else a.dtype
            return Kind(
                tile, None if repr(value_of(other)) == "tl.float64" else FLOAT32
            )
        wide = same(a.dtype, INT64) or same(b.dtype, INT64)
        floats = isinstance(node.op, ast.Div) or isinstance(value_of(node.right), float)
        return Kind(tile, INT64 if wide and not floats else None)

    def _call(self, node: ast.Call) -> Kind:
        operands = [*node.args, *(it.value for it in node.keywords)]
        match callee(node), node.func:
            case "tl.arange", _:
                return Kind(True)
            case "tl.zeros" | "tl.full", _:
                return Kind(True, operands[-1])
            case "tl.dot", _:
                return Kind(True, FLOAT32)
            case "tl.trans", _:
                return self.kind(operands[0])
            case "tl.cast", _:
                return Kind(self.kind(operands[0]).tile, operands[1])
            case "tl.load", _:
                return Kind(self.kind(operands[0]).tile, getattr(node, "dtype", None))
            case "tl.program_id", _:
                return Kind()
            case function, ast.Attribute(value, "to") if not function.startswith("tl."):
                return Kind(self.kind(value).tile, operands[0])
            case function, _ if function.startswith("tl."):
                return Kind(any(self.kind(it).tile for it in operands))
        return Kind(
            getattr(node, "tile", self.in_kernel and not all(map(is_const, operands)))
        )


def _either(a: Kind, b: Kind) -> Kind:
    return Kind(a.tile or b.tile, a.dtype if same(a.dtype, b.dtype) else None)
