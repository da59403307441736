"""Folds statements in order: what is known flows on, and decided branches go."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from kernfit.specialize import variables
from kernfit.specialize.comments import in_comment, in_docstring
from kernfit.specialize.fold import condition, fold
from kernfit.specialize.kinds.dtypes import POINTER
from kernfit.specialize.kinds.kind import UNKNOWN
from kernfit.specialize.kinds.spelling import kind_of, loosened, text_of
from kernfit.specialize.loops import Steps
from kernfit.specialize.nodes import (
    TemplateFault,
    assigned,
    callee,
    const,
    expression,
    has_effect,
    is_const,
    mentions,
    name,
    same,
)
from kernfit.specialize.scope import Scope
from kernfit.specialize.syntax import Note, code, drop_heading, ends, remark, remarked
from kernfit.specialize.variables import Carried, Statements, assignment


def fold_function(body: Sequence[ast.stmt], scope: Scope) -> Statements:
    """A whole function, whose parameters are in the scope."""
    scope.own = frozenset(assigned(body))
    nested = assigned(it for it in body if hasattr(it, "body"))
    return [*variables.entered(sorted(nested), scope), *fold_block(body, scope)]


def fold_block(body: Sequence[ast.stmt], scope: Scope) -> Statements:
    result: Statements = []
    for statement in body:
        if isinstance(statement, Note):
            result.append(Note(in_comment(statement.text, scope)))
            continue
        scope.notes.line = line = getattr(statement, "lineno", 0)
        try:
            folded = _statement(statement, scope)
        except TemplateFault as fault:
            fault.line = fault.line or line
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as problem:
            cause = (
                f"cannot evaluate an expression: {type(problem).__name__}: {problem}"
            )
            raise TemplateFault(cause, line=line) from problem
        if isinstance(statement, ast.If | ast.For) and not code(folded):
            drop_heading(result)
        if folded and type(folded[-1]) is type(statement):
            if (
                len(folded) == 1
                or isinstance(statement, ast.Assign)
                and _is_single(statement)
            ):
                remarked(
                    folded[-1],
                    remark(folded[-1]) or in_comment(remark(statement), scope),
                )
        result += folded
        if ends(folded):
            break
    return result


def _is_single(statement: ast.Assign) -> bool:
    return isinstance(statement.targets[0], ast.Name)


def _statement(statement: ast.stmt, scope: Scope) -> Statements:
    match statement:
        case ast.Assign([ast.Name(target)], value):
            return _assign(target, value, scope)
        case ast.Assign([ast.Tuple(targets)], value) if all(
            isinstance(it, ast.Name) for it in targets
        ):
            return _unpack(mentions(statement.targets[0]), fold(value, scope), scope)
        case ast.AugAssign(ast.Name(target), op, value):
            result = _assign(target, ast.BinOp(name(target), op, value), scope)
            match result[-1:]:
                case [
                    ast.Assign([ast.Name() as variable], ast.BinOp(left, last, right))
                ]:
                    if same(left, name(variable.id)) and same(op, last):
                        result[-1] = ast.AugAssign(variable, op, right)
            return result
        case ast.AnnAssign(ast.Name(target), annotation, ast.expr() as value):
            if scope.in_kernel and same(annotation, expression("tl.constexpr")):
                return _constant(target, annotation, fold(value, scope), scope)
            return _assign(target, value, scope)
        case ast.If():
            return _branch(statement, scope)
        case ast.For(ast.Name(), orelse=[]) | ast.While(orelse=[]):
            return _loop(statement, scope)
        case ast.Expr(ast.Constant(str(text))):
            return [ast.Expr(const(in_docstring(text, scope)))]
        case ast.Expr(ast.Constant()):
            return [statement]
        case ast.Expr(value):
            value = fold(value, scope)
            stays = has_effect(value) or not (scope.in_kernel or is_const(value))
            return [ast.Expr(value)] if stays else []
        case ast.Return(value):
            return [ast.Return(value and fold(value, scope))]
        case ast.Pass():
            return []
    line = ast.unparse(statement).split("\n")[0]
    raise TemplateFault(f"templates cannot hold this kind of statement: {line}", line)


def _assign(target: str, written: ast.expr, scope: Scope) -> Statements:
    value = fold(written, scope)
    if isinstance(written, ast.BinOp):
        value = variables.moved(target, value, scope)
    root, kind = value, kind_of(value)
    while isinstance(root, ast.BinOp):
        root = root.left
    if isinstance(root, ast.Name) and kind.types == {POINTER} and not kind.tile:
        if target in mentions(written) and root.id != target + scope.mark:
            scope.notes.views.setdefault(target + scope.mark, root.id)
    statements = assignment(target, value, scope)
    if callee(written) == "scratch":
        scope.bound.pop(target, None)  # an absent buffer is still passed by its name
    return statements


def _constant(
    target: str, annotation: ast.expr, value: ast.expr, scope: Scope
) -> Statements:
    value = loosened(value) or value
    if not kind_of(value).is_constexpr:
        raise TemplateFault(f"{target} is a tl.constexpr, but its value is not")
    scope.forget([target])
    scope.kinds[target + scope.mark] = replace(kind_of(value), text=text_of(value))
    if is_const(value):
        scope.bound[target] = value
    return [
        ast.AnnAssign(ast.Name(target + scope.mark, ast.Store()), annotation, value, 1)
    ]


def _unpack(targets: list[str], value: ast.expr, scope: Scope) -> Statements:
    own = [it + scope.mark for it in targets]
    if isinstance(value, ast.Tuple) and len(value.elts) == len(targets):
        if not any(set(own[:i]) & _needs(it) for i, it in enumerate(value.elts)):
            pairs = zip(targets, value.elts, strict=True)
            return [it for pair in pairs for it in assignment(*pair, scope)]
    whole = kind_of(value)
    kinds = whole.parts or [replace(UNKNOWN, inputs=whole.inputs)] * len(targets)
    if len(kinds) != len(targets):
        raise TemplateFault(
            f"{len(kinds)} values are unpacked into {len(targets)} names"
        )
    before = variables.declared(targets, kinds, scope)
    stores: list[ast.expr] = [ast.Name(it, ast.Store()) for it in own]
    return [*before, ast.Assign([ast.Tuple(stores, ast.Store())], value)]


def _needs(value: ast.expr) -> set[str]:
    tensor = kind_of(value).tensor
    return {
        it
        for each in (value, *(tensor.strides if tensor else ()))
        for it in mentions(each)
    }


def _branch(branch: ast.If, scope: Scope) -> Statements:
    test = fold(branch.test, scope)
    known = kind_of(test)
    sides = [assigned(it) for it in (branch.body, branch.orelse)]
    partly = {
        it
        for it in sides[0] ^ sides[1]
        if it.endswith("_ok") and not scope.has_mask(it)
    }
    if known.truth is not None and not has_effect(test):
        result = fold_block(branch.body if known.truth else branch.orelse, scope)
    else:
        ways = [(scope.fork(), it) for it in (branch.body, branch.orelse)]
        if isinstance(test, ast.Name) and known.is_constexpr and scope.in_kernel:
            if not test.id.endswith(scope.mark):  # so it never changes
                for (inner, _), truth in zip(ways, (True, False), strict=True):
                    inner.truths = {**scope.truths, test.id: truth}
        ways = [(inner, fold_block(body, inner)) for inner, body in ways]
        result = [ast.If(condition(test), ways[0][1], ways[1][1])]
        going = [it for it in ways if not ends(it[1])] or ways[:1]
        if len(going) == 1:
            vars(scope).update(vars(going[0][0]))
        else:
            for mask in sorted(partly) if known.is_constexpr else ():
                if any(inner.has_mask(mask) for inner, _ in ways):
                    for inner, body in ways:
                        if not inner.has_mask(mask):
                            body += assignment(mask, const(True), inner)
            variables.meet(scope, ways)
    if not known.is_constexpr:
        scope.ended |= partly
    return result


def _loop(loop: ast.For | ast.While, scope: Scope) -> Statements:
    names = sorted(assigned([loop]))
    fresh = {it for it in names if it.endswith("_ok") and not scope.has_mask(it)}
    steps = Steps(fold(loop.iter, scope), scope) if isinstance(loop, ast.For) else None
    counter = mentions(loop.target)[0] if isinstance(loop, ast.For) else ""
    if steps and steps.is_empty:
        result = []
    elif steps and steps.single is not None:
        result = assignment(counter, steps.single, scope)
        if steps.kind.is_constexpr:
            scope.bound[counter] = steps.single
        result += fold_block(loop.body, scope)
    else:
        carried = Carried(names, scope)
        while True:
            inner = scope.fork()
            if steps:
                inner.kinds[counter + scope.mark] = steps.kind
            test = fold(getattr(loop, "test", const(True)), inner)
            body = fold_block(loop.body, inner)
            if not carried.widen(inner):
                break
        body += [] if ends(body) else carried.closing(inner)
        carried.leave(inner)
        target = ast.Name(counter + scope.mark, ast.Store())
        again = (
            ast.For(target, steps.node, body, [])
            if steps
            else ast.While(test, body, [])
        )
        result = [*carried.before, again]
    scope.ended |= fresh
    return result
