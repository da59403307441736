"""Turns a template's functions into a module.

Kernels and their helpers are written as closures over the `launch` function. Each is
folded where it is used, and gets as parameters just the names that it still needs.
"""

import ast
import builtins
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kernfit.specialize.algebra import product
from kernfit.specialize.flow import fold_block
from kernfit.specialize.fold import fold
from kernfit.specialize.nodes import (
    TemplateFault,
    assign,
    assigned,
    call,
    callee,
    const,
    expression,
    integer,
    is_const,
    mentions,
    name,
    rebuilt,
    same,
    value_of,
)
from kernfit.specialize.prune import prune
from kernfit.specialize.scope import Scope, TensorRef
from kernfit.specialize.syntax import Note, code, remarked, unparse
from kernfit.templates._shared.assumptions import MultipleOf

LAUNCH_OPTIONS = ("num_warps", "num_stages", "maxnreg", "fine_grain")
HOST_HELPERS = ("bit_length", "cdiv", "itemsize", "next_power_of_2")


@dataclass(frozen=True)
class Interface:
    """The names that the runtime offers, in the order that signatures use."""

    names: Sequence[str]
    constexprs: Collection[str]
    unaligned: Collection[str]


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
        self.emitted: dict[str, ast.FunctionDef] = {}
        self.bodies: dict[str, list[list[ast.stmt]]] = {}
        self.outer: list[str] = []
        self.closure: Scope
        self.helpers: dict[str, tuple[list[ast.stmt], list[str], bool]] = {}

    def link(self, scope: Scope, knobs: Sequence[ast.stmt]) -> str:
        """The module's source. `knobs` compute those that are left to each call."""
        body = [*knobs, Note(), *self.host.body]
        self.outer = list(
            dict.fromkeys([*self.interface.names, *sorted(assigned(body))])
        )
        scope = replace(scope.fork(), resolve=self._in_host)
        body = [*knobs, *fold_block(body[len(knobs) :], scope)]
        body, free = self._close(body, {"plan", *HOST_HELPERS})
        parameters = [it for it in free if it in self.interface.names]
        host = self._define("launch", ["plan", *parameters], body, [])
        return self._imports(host) + unparse([*self.emitted.values(), host])

    def _imports(self, host: ast.FunctionDef) -> str:
        used = [it for it in HOST_HELPERS if it in mentions(host)]
        helpers = f"\nfrom .._shared.arithmetic import {', '.join(used)}\n"
        return "import triton\nimport triton.language as tl\n" + helpers * bool(used)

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
            elif tensor := _tensor(value, scope):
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
        body = [*self._hints(free, scope), *body]
        title = self._emit(title, free, body, self._decorator(function, free, inner))
        arguments = [name(title), fold(programs, scope), *map(name, free)]
        return call("plan.run", *arguments, **options)

    def _in_kernel(self, node: ast.Call, scope: Scope) -> ast.expr | None:
        """Fold a helper for these arguments; one that is a single return is inlined."""
        if callee(node) == "tl.associative_scan":
            combine = self.functions[ast.unparse(node.args[2])]
            self.emitted[combine.name] = combine
        if callee(node) not in self.functions:
            return None
        function = self.functions[callee(node)]
        arguments = _arguments(function, node, scope)
        body, free, tile = self._helper(function, arguments, scope, numbers=True)
        used = [it for statement in body for it in mentions(statement)]
        match code(body):
            case [ast.Return(ast.expr() as value)] if all(
                used.count(key) <= 1 or isinstance(it, ast.Name)
                for key, it in arguments.items()
            ):
                return _substituted(value, arguments)
        # Numbers stay arguments, so that one function serves all its calls.
        if any(integer(it) is not None for it in arguments.values()):
            body, free, tile = self._helper(function, arguments, scope, numbers=False)
            used = [it for statement in body for it in mentions(statement)]
        passed = {key: it for key, it in arguments.items() if key in used}
        title = self._emit(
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
        defined = {"tl", *self.outer, *self.functions, *self.emitted, *vars(builtins)}
        for unknown in sorted(live - defined - assigned(body)):
            raise TemplateFault(f"{unknown!r} is undefined", unknown)
        free = [it for it in self.outer if it in live]
        return body, sorted(free, key=self._is_constexpr)

    def _is_constexpr(self, identifier: str) -> bool:
        local = identifier not in self.interface.names
        return identifier in self.interface.constexprs or local and identifier.isupper()

    def _hints(self, parameters: list[str], scope: Scope) -> list[ast.stmt]:
        """Triton finds multiples of 16 itself. Smaller ones it has to be shown."""
        hints = []
        for it in parameters:
            limit = scope.limits.get(it)
            if isinstance(limit, MultipleOf) and 1 < (n := limit.n & -limit.n) < 16:
                hint = assign(it, expression(f"{it} // {n} * {n}"))
                hints.append(remarked(hint, "# exact; keeps accesses wide"))
        return hints

    def _decorator(
        self, function: ast.FunctionDef, free: list[str], scope: Scope
    ) -> ast.expr:
        lists = {"do_not_specialize_on_alignment": list(self.interface.unaligned)}
        for decorator in function.decorator_list:
            for keyword in getattr(decorator, "keywords", []):
                names = ast.literal_eval(keyword.value)
                lists[keyword.arg] = [
                    ast.unparse(fold(name(it), scope)) for it in names
                ]
        kept = {key: [it for it in free if it in names] for key, names in lists.items()}
        options = ", ".join(f"{key}={names}" for key, names in kept.items() if names)
        return expression(f"triton.jit({options})" if options else "triton.jit")

    def _emit(
        self,
        title: str,
        parameters: list[str],
        body: list[ast.stmt],
        decorator: ast.expr,
    ) -> str:
        """Add a function, numbered if another of its name came out differently."""
        for number in range(1, len(self.emitted) + 2):
            unique = title if number == 1 else f"{title}_{number}"
            if any(it is body for it in self.bodies.get(unique, [])):
                break
            function = self._define(unique, parameters, body, [decorator])
            other = self.emitted.setdefault(unique, function)
            if other is function or same(other, function):
                self.bodies.setdefault(unique, []).append(body)
                break
        return unique

    def _define(
        self,
        title: str,
        parameters: list[str],
        body: list[ast.stmt],
        decorators: list[ast.expr],
    ) -> ast.FunctionDef:
        typed = [
            f"{it}: tl.constexpr" if decorators and self._is_constexpr(it) else it
            for it in parameters
        ]
        (function,) = ast.parse(f"def {title}({', '.join(typed)}): ...").body
        assert isinstance(function, ast.FunctionDef)
        texts = [it for it in body if not isinstance(it, Note) and not code([it])]
        function.body = texts + [it for it in body if it not in texts]
        function.decorator_list = decorators
        return function


def _tensor(node: ast.expr, scope: Scope) -> TensorRef | None:
    """The tensor that `x` or `x.T` (its last two dimensions swapped) names, if any."""
    match node:
        case ast.Name(identifier):
            return scope.tensors.get(identifier)
        case ast.Attribute(inner, "T") if tensor := _tensor(inner, scope):
            sizes, strides = (
                (*it[:-2], it[-1], it[-2]) for it in (tensor.sizes, tensor.strides)
            )
            return replace(tensor, sizes=sizes, strides=strides)
    return None


def _arguments(
    function: ast.FunctionDef, node: ast.Call, scope: Scope
) -> dict[str, ast.expr]:
    parameters = [it.arg for it in function.args.args]
    given = dict(
        zip(reversed(parameters), reversed(function.args.defaults), strict=False)
    )
    given |= dict(zip(parameters, node.args, strict=False))
    given |= {str(it.arg): it.value for it in node.keywords}
    if set(given) != set(parameters) or len(node.args) > len(parameters):
        raise TemplateFault(
            f"wrong arguments in {ast.unparse(node)}", f"{function.name}("
        )
    return {it: fold(given[it], scope) for it in parameters}


def _substituted(node: ast.expr, arguments: dict[str, ast.expr]) -> ast.expr:
    if isinstance(node, ast.Name):
        return arguments.get(node.id, node)
    result: ast.expr = rebuilt(node, lambda it: _substituted(it, arguments))
    vars(result).update(
        {it: vars(node)[it] for it in ("dtype", "tile") if it in vars(node)}
    )
    return result
