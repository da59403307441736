"""Turns a template's functions into a module.

Kernels and their helpers are written as closures over the `launch` function. Each is
folded where it is used, and gets as parameters just the names that it still needs.
"""

import ast
import builtins
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernfit.specialize.algebra import product
from kernfit.specialize.arguments import bind, named_tensor, substituted
from kernfit.specialize.definitions import Definitions, Interface, hints
from kernfit.specialize.flow import fold_block
from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import (
    TemplateFault,
    assigned,
    call,
    callee,
    const,
    expression,
    integer,
    is_const,
    mentions,
    name,
    value_of,
)
from kernfit.specialize.prune import prune
from kernfit.specialize.scope import Scope, TensorRef
from kernfit.specialize.syntax import Note, code

LAUNCH_OPTIONS = ("num_warps", "num_stages", "maxnreg", "fine_grain")
HOST_HELPERS = ("bit_length", "cdiv", "itemsize", "next_power_of_2")


def contiguous(pointer: str, sizes: Sequence[ast.expr], dtype: ast.expr) -> TensorRef:
    strides = [product(sizes[i + 1 :]) for i in range(len(sizes))]
    return TensorRef(pointer, tuple(sizes), tuple(strides), dtype)


class Linker:
    def __init__(self, module: Sequence[ast.stmt], interface: Interface) -> None:
        self.functions = {
            it.name: it for it in module if isinstance(it, ast.FunctionDef)
        }
        if "launch" not in self.functions:
            raise TemplateFault("the template defines no launch()", "def ")
        for stray in code(module):
            if not isinstance(stray, ast.FunctionDef):
                line = ast.unparse(stray).split("\n")[0]
                raise TemplateFault("a template holds only functions", line)
        self.host = self.functions.pop("launch")
        self.interface = interface
        self.module = Definitions(interface)
        self.outer: list[str] = []
        self.closure: Scope
        self.helpers: dict[str, tuple[list[ast.stmt], list[str], bool]] = {}

    def link(self, scope: Scope, knobs: Sequence[ast.stmt]) -> list[ast.FunctionDef]:
        """The module's functions. `knobs` compute those that are left to each call."""
        body = [*knobs, Note(), *self.host.body]
        self.outer = list(
            dict.fromkeys([*self.interface.names, *sorted(assigned(body))])
        )
        scope = replace(scope.fork(), resolve=self._in_host)
        body = [*knobs, *fold_block(body[len(knobs) :], scope)]
        body, free = self._close(body, {"plan", *HOST_HELPERS})
        parameters = [it for it in free if it in self.interface.names]
        host = self.module.define("launch", ["plan", *parameters], body, [])
        return [*self.module.emitted.values(), host]

    def _in_host(self, node: ast.Call, scope: Scope) -> ast.expr | None:
        match node:
            case ast.Call(ast.Name("scratch")):
                return self._scratch(node, scope)
            case ast.Call(ast.Subscript(ast.Name(kernel), programs)):
                if kernel not in self.functions:
                    raise TemplateFault(f"{kernel!r} is not defined", kernel)
                return self._launch(kernel, programs, node.keywords, scope)
        return None

    def _scratch(self, node: ast.Call, scope: Scope) -> ast.expr:
        options = {it.arg: fold(it.value, scope) for it in node.keywords}
        dtype = options.get("dtype") or fold(name("float32"), scope)
        sizes = [fold(it, scope) for it in node.args]
        target = vars(node)["target"]
        scope.tensors[target] = contiguous(target, sizes, dtype)
        width = {"bits": const(32)} if scope.index_bits == 32 else {}
        buffer = call("plan.scratch", ast.List(sizes, ast.Load()), dtype, **width)
        when = options.get("when", const(True))
        if is_const(when):
            return buffer if when.value else const(None)
        return ast.IfExp(when, buffer, const(None))

    def _launch(
        self, kernel: str, programs: ast.expr, keywords: list[ast.keyword], scope: Scope
    ) -> ast.expr:
        """Keywords other than Triton's own give closure names another meaning."""
        inner = replace(scope.fork(), in_kernel=True, kinds={}, resolve=self._in_kernel)
        self.outer += [it for it in scope.kinds if it not in self.outer]
        options, title = {}, kernel
        for keyword in keywords:
            key, value = str(keyword.arg), keyword.value
            if key == "name":
                title = value_of(value)
            elif key in LAUNCH_OPTIONS:
                if value_of(option := fold(value, scope)) not in (None, False):
                    options[key] = option
            elif tensor := named_tensor(value, scope):
                inner.bound.pop(key, None)
                inner.tensors[key] = tensor
            else:
                inner.bound[key] = fold(value, scope)
        self.closure, self.helpers = inner, {}
        function = self.functions[kernel]
        for shadow in assigned(function.body) & set(self.outer) - set(inner.tensors):
            raise TemplateFault(
                f"{kernel} assigns to the outer name {shadow}", f"{shadow} ="
            )
        body, free = self._close(fold_block(function.body, inner.fork()), ())
        body = [*hints(free, scope), *body]
        decorator = self.module.decorator(function, free, inner)
        title = self.module.emit(title, free, body, decorator)
        arguments = [name(title), fold(programs, scope), *map(name, free)]
        return call("plan.run", *arguments, **options)

    def _in_kernel(self, node: ast.Call, scope: Scope) -> ast.expr | None:
        """Fold a helper for these arguments; one that is a single return is inlined."""
        if callee(node) == "tl.associative_scan":
            combine = self.functions[ast.unparse(node.args[2])]
            self.module.emitted[combine.name] = combine
        if callee(node) not in self.functions:
            return None
        function = self.functions[callee(node)]
        arguments = bind(function, node, scope)
        body, free, tile = self._helper(function, arguments, scope, numbers=True)
        used = [it for statement in body for it in mentions(statement)]
        match code(body):
            case [ast.Return(ast.expr() as value)] if all(
                used.count(key) <= 1 or isinstance(it, ast.Name)
                for key, it in arguments.items()
            ):
                return substituted(value, arguments)
        # Numbers stay arguments, so that one function serves all its calls.
        if any(integer(it) is not None for it in arguments.values()):
            body, free, tile = self._helper(function, arguments, scope, numbers=False)
            used = [it for statement in body for it in mentions(statement)]
        passed = {key: it for key, it in arguments.items() if key in used}
        title = self.module.emit(
            function.name, [*passed, *free], body, expression("triton.jit")
        )
        result = call(title, *passed.values(), *map(name, free))
        vars(result)["tile"] = tile
        return result

    def _helper(
        self,
        function: ast.FunctionDef,
        arguments: dict[str, ast.expr],
        scope: Scope,
        numbers: bool,
    ) -> tuple[list[ast.stmt], list[str], bool]:
        """A helper's body, the outer names that it needs, and if it may give a tile."""
        kinds = {key: scope.kind(it) for key, it in arguments.items()}
        constants = {
            key: it
            for key, it in arguments.items()
            if is_const(it) and (numbers or key.isupper() or integer(it) is None)
        }
        dtypes = [
            (it.tile, it.dtype and ast.unparse(it.dtype)) for it in kinds.values()
        ]
        key = repr(
            (function.name, dtypes, {k: it.value for k, it in constants.items()})
        )
        if key not in self.helpers:
            inner = self.closure.fork()
            for parameter in arguments:
                inner.bound.pop(parameter, None)
                inner.tensors.pop(parameter, None)
            inner.kinds, inner.bound = kinds, inner.bound | constants
            body, free = self._close(fold_block(function.body, inner), arguments)
            nodes = ast.walk(ast.Module(body, []))
            values = [
                it.value for it in nodes if isinstance(it, ast.Return) and it.value
            ]
            self.helpers[key] = body, free, any(inner.kind(it).tile for it in values)
        return self.helpers[key]

    def _close(
        self, body: list[ast.stmt], given: Collection[str]
    ) -> tuple[list[ast.stmt], list[str]]:
        """The live statements, and the outer names that they need."""
        live: set[str] = set()
        body = prune(body, live)
        live.difference_update(given)
        defined = {
            "tl",
            *self.outer,
            *self.functions,
            *self.module.emitted,
            *vars(builtins),
        }
        for unknown in sorted(live - defined - assigned(body)):
            raise TemplateFault(f"{unknown!r} is undefined", unknown)
        free = [it for it in self.outer if it in live]
        return body, sorted(free, key=self.interface.is_constexpr)
