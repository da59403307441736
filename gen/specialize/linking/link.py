"""Turns a template's functions into a module.

Kernels and their helpers are written as closures over the `launch` function. Each is
folded where it is used, and gets as parameters just the names that it still needs.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernfit.errors import suggest
from kernfit.specialize.algebra import product
from kernfit.specialize.flow import fold_function
from kernfit.specialize.fold import fold
from kernfit.specialize.kinds.dtypes import only
from kernfit.specialize.kinds.kind import UNKNOWN, either, ranged
from kernfit.specialize.kinds.spelling import having, kind_of, seen_as
from kernfit.specialize.linking.arguments import defaults, operand, operands_of
from kernfit.specialize.linking.closure import Closure, Interface
from kernfit.specialize.linking.declared import bits_of
from kernfit.specialize.linking.decorators import check_decorators, listed
from kernfit.specialize.linking.definitions import Definitions, hints
from kernfit.specialize.linking.helpers import Helpers, sealed
from kernfit.specialize.linking.joint import JOINT, JointClosure
from kernfit.specialize.linking.kin import Launch, Peers, common_order
from kernfit.specialize.linking.nesting import nested
from kernfit.specialize.linking.outer import check_assignments, outer_names
from kernfit.specialize.linking.partitions import (
    SPECIALIZE,
    as_calls,
    keep_layouts,
    restore_pairs,
)
from kernfit.specialize.linking.tuples import drop_unread
from kernfit.specialize.nodes import (
    TemplateFault,
    assigned,
    call,
    callee,
    const,
    effective,
    literal,
    mentions,
    name,
    renamed,
    spelling,
    value_of,
)
from kernfit.specialize.scope import Scope, TensorRef
from kernfit.specialize.syntax import Note, code

LAUNCH_OPTIONS = (
    "num_warps",
    "num_stages",
    "maxnreg",
    "num_ctas",
    "launch_pdl",
    "fine_grain",
)


def contiguous(pointer: str, sizes: Sequence[ast.expr], dtype: ast.expr) -> TensorRef:
    strides = [product(sizes[i + 1 :]) for i in range(len(sizes))]
    return TensorRef(pointer, tuple(sizes), tuple(strides), dtype)


def _reshaped(tensor: ast.expr, sizes: Sequence[ast.expr]) -> ast.expr:
    own = kind_of(tensor)
    if own.tensor is None or own.inputs:
        raise TemplateFault("reshaped() takes scratch or an Output", "reshaped(")
    laid_out = contiguous("", sizes, literal("float32")).kind.tensor
    return seen_as(tensor, replace(own, tensor=laid_out))


def _in_width(host: ast.FunctionDef, scope: Scope) -> ast.FunctionDef:
    """`host` serves both widths of offsets, and the new `launch` gives it this variant's."""
    host.name = "launch_with"
    names = ", ".join(it.arg for it in host.args.args[1:])
    dtype = f"tl.int{value_of(scope.bound['index_bits'])}"
    (result,) = ast.parse(f"def launch({names}): {host.name}({dtype}, {names})").body
    assert isinstance(result, ast.FunctionDef)
    return result


class Linker:
    """`start` gives a scope in which the knobs can be folded, before there is a template."""

    def __init__(self, module: Sequence[ast.stmt], interface: Interface) -> None:
        self.interface = interface
        self.functions: dict[str, ast.FunctionDef] = {}
        self.kin: Sequence[Launch] = ()
        self._surveyed: list[Launch] | None = None
        self.read(module)

    def read(self, module: Sequence[ast.stmt]) -> None:
        for it in code(module):
            if not isinstance(it, ast.FunctionDef):
                line = ast.unparse(it).split("\n")[0]
                raise TemplateFault("a template holds only functions", line, it.lineno)
            check_decorators(it)
            self.functions[it.name] = it

    def start(self, scope: Scope) -> None:
        self.module = Definitions(self.interface, scope.notes)
        self.helpers = Helpers(self.module, set())
        scope.mark, scope.resolve = scope.notes.fresh(), self._in_host
        scope.notes.declared = frozenset(self.interface.names)
        self.host = scope

    def link(
        self, scope: Scope, knobs: Sequence[ast.stmt], kin: Sequence[Launch] = ()
    ) -> list[ast.FunctionDef]:
        """The module's functions. `knobs` compute those that are left to each call.

        With `kin`, which includes what this template launches, kernels serve all of those.
        """
        self.kin = kin
        self.module.order_by([it + JOINT for it in common_order(kin)])
        body = self.module.close(self._folded(scope, knobs), scope.mark)
        parameters = ["plan", *(it for it in body.free if it in self.interface.names)]
        width = mentions(scope.index_type) if scope.index_type else []
        host = self.module.define("launch", [*width, *parameters], body)
        functions = self.module.finished(host)
        drop_unread(functions)
        keep_layouts(functions)
        restore_pairs(functions)
        functions = nested(functions)
        return [*functions, _in_width(host, scope)] if width else functions

    def survey(self, scope: Scope, knobs: Sequence[ast.stmt]) -> list[Launch]:
        """In place of `link`: what the template launches. No kernel is folded."""
        self._surveyed = []
        self._folded(scope, knobs)
        return self._surveyed

    def _folded(self, scope: Scope, knobs: Sequence[ast.stmt]) -> list[ast.stmt]:
        if "launch" not in self.functions:
            raise TemplateFault("the template defines no launch()", "def ")
        statements = self.functions.pop("launch").body
        self.outer = {*self.interface.names, *assigned(statements)}
        self.outer |= set(map(spelling, assigned(knobs)))
        self.host = scope = scope.fork()
        return [*knobs, Note(), *fold_function(statements, scope)]

    def _in_host(self, node: ast.Call, scope: Scope) -> ast.expr | None:
        match node:
            case ast.Call(ast.Name("scratch")):
                return self._scratch(node, scope)
            case ast.Call(ast.Name("aligned"), [tensor]) if not self._called(
                node, scope
            ):
                if kind_of(tensor := fold(tensor, scope)).multiple == 16:
                    return const(True)
                asked = ast.Attribute(tensor, "aligned", ast.Load())
                return having(asked, ranged(only("bool")))
            case ast.Call(ast.Name("reshaped"), [tensor, *sizes]) if not self._called(
                node, scope
            ):
                return _reshaped(fold(tensor, scope), [fold(it, scope) for it in sizes])
            case ast.Call(ast.Subscript(ast.Name(kernel))):
                if kernel not in self.functions:
                    raise TemplateFault(f"{kernel!r} is not defined", kernel)
                return self._launch(self.functions[kernel], node, scope)
        carried = vars(node).get("definition")
        if function := carried() if carried else self._called(node, scope):
            outer = scope.lookup if scope.mark == self.host.mark else scope.outer
            return self.helpers.call(function, node, scope, outer)
        return None

    def _called(self, node: ast.Call, scope: Scope) -> ast.FunctionDef | None:
        return self.functions.get(callee(node))

    def _scratch(self, node: ast.Call, scope: Scope) -> ast.expr:
        options = {it.arg: fold(it.value, scope) for it in node.keywords}
        for it in options.keys() - {"dtype", "when"}:
            raise TemplateFault(f"scratch() has no keyword {it}", str(it))
        dtype = options.get("dtype") or literal("float32")
        sizes = [fold(it, scope) for it in node.args]
        bits = bits_of(scope.index_type) if scope.index_type else const(32)
        width = {"bits": bits} if scope.index_type or scope.index_bits == 32 else {}
        buffer: ast.expr = call(
            "plan.scratch", ast.List(sizes, ast.Load()), dtype, **width
        )
        when = options.get("when", const(True))
        if kind_of(when).truth is None:
            buffer = ast.IfExp(when, buffer, const(None))
        elif not kind_of(when).truth:
            buffer = name("None")  # no constant: to the template it is still a tensor
        return having(buffer, contiguous("", sizes, dtype).kind)

    def _launch(
        self, function: ast.FunctionDef, node: ast.Call, scope: Scope
    ) -> ast.expr:
        """Keywords other than Triton's own give outer names another meaning."""
        assert isinstance(node.func, ast.Subscript)
        if node.args or function.args.args:
            raise TemplateFault(
                f"a launch passes {function.name} its operands by keyword"
            )
        programs = fold(node.func.slice, scope)
        self.module.close([ast.Expr(programs)], scope.notes.fresh())  # checks its names
        options, rebound, title = {}, {}, function.name
        for key, value in ((str(it.arg), it.value) for it in node.keywords):
            if key == "name":
                title = str(value_of(value))
            elif key in LAUNCH_OPTIONS:
                if value_of(option := fold(value, scope)) not in (None, False):
                    options[key] = option
            elif key in (operands_of(function) or self._names):
                rebound[key] = fold(value, scope)
            else:
                valid = [
                    *LAUNCH_OPTIONS,
                    *(operands_of(function) or sorted(self._names)),
                ]
                nearest = suggest(key, valid).partition(" (")[0]
                raise TemplateFault(f"the keyword {key} names nothing; {nearest}", key)
        if not title.isidentifier():
            raise TemplateFault(f"name is {title!r}; expected a Python name in quotes")
        offered = scope.fork(), rebound, kind_of(programs), self.interface
        launch = Launch(function, title, *offered, self.functions)
        if self._surveyed is not None:
            self._surveyed.append(launch)
            return effective(call("plan.run"))
        kernel, arguments = self._kernel(launch)
        return having(
            effective(call("plan.run", name(kernel), programs, *arguments, **options)),
            UNKNOWN,
        )

    @functools.cached_property
    def _names(self) -> set[str]:
        """Those that a launch can give a meaning."""
        used = set().union(*map(outer_names, self.functions.values()))
        return self.outer | used - self.functions.keys()

    def _kernel(self, launch: Launch) -> tuple[str, list[ast.expr]]:
        function, host, lists = launch.kernel, launch.host, listed(launch.kernel)
        steady = lists.get("do_not_specialize", ())
        closure: Closure | JointClosure
        find: Callable[[str], ast.FunctionDef | None]
        if self.kin:
            peers = Peers(function, self.kin)
            closure = JointClosure(launch, peers, steady)
            title, find = peers.title, peers.function
            grid = functools.reduce(either, (it.grid for it in peers.launches))
        else:
            closure = Closure(host, launch.rebound, self.interface, steady)
            title, find, grid = launch.title, self.functions.get, launch.grid
        helpers = Helpers(self.module, closure.constexprs)

        def resolve(node: ast.Call, scope: Scope) -> ast.expr | None:
            if helper := find(callee(node)):
                return helpers.call(helper, node, scope, closure.lookup)
            if callee(node) in ("tl.associative_scan", "tl.reduce"):
                return self._combining(node, scope)
            if callee(node) == SPECIALIZE and "has_calls" not in vars(node):
                return fold(as_calls(node), scope)
            return None

        scope = Scope(
            {}, {}, host.limits, host.index_bits, {}, True, resolve, closure.lookup
        )
        scope.index_type = closure.index_type
        scope.on_host, scope.grid = closure.passed, grid
        scope.notes, scope.mark, line = host.notes, host.notes.fresh(), host.notes.line
        if stated := operands_of(function):
            found = {it: operand(function, it, closure.lookup) for it in stated}
            found |= {
                k: fold(it, scope)
                for k, it in defaults(function).items()
                if not found[k]
            }
            scope.outer = sealed(found, closure.lookup)
        else:
            check_assignments(function, self.outer, closure.lookup)
        body = self.module.close(fold_function(function.body, scope), scope.mark)
        host.notes.line = line
        free = sorted(body.free, key=closure.constexprs.__contains__)
        body = replace(body, statements=[*hints(free, scope), *body.statements])
        marked = {"do_not_specialize_on_alignment": self.interface.unaligned} | {
            key: [getattr(closure.lookup(it), "id", "") for it in names]
            for key, names in lists.items()
        }
        kernel = self.module.emit(
            function, free, body, closure.constexprs, marked, launch.rebound, title
        )
        return kernel, [closure.values.get(it) or name(it) for it in free]

    def _combining(self, node: ast.Call, scope: Scope) -> ast.expr | None:
        """Triton calls the function that combines, so it keeps its whole signature."""
        given = [
            *node.args[2:3],
            *(it.value for it in node.keywords if it.arg == "combine_fn"),
        ]
        function = self.functions.get(getattr(given[0], "id", "")) if given else None
        if function is None:
            return None
        inner = replace(scope, bound={}, mark=scope.notes.fresh(), ended=frozenset())
        parameters = [it.arg + inner.mark for it in function.args.args]
        inner.kinds = dict.fromkeys(parameters, UNKNOWN)
        body = self.module.close(
            fold_function(function.body, inner), inner.mark, parameters
        )
        for it in sorted(set(body.free) - set(parameters)):
            raise TemplateFault(
                f"{function.name} combines, so it cannot use {spelling(it)}"
            )
        emitted = name(self.module.emit(function, parameters, body, (), {}))
        return fold(renamed(node, {function.name: emitted}), scope)
