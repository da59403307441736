"""Random blocks of statements, with branches and loops."""

from .accesses import choose_tensor, narrow_mask, new_index, read, swap, view, write
from .expressions import expand
from .grammar import rules
from .scope import ROW, SCALAR, Bound, Value
from .statements import (
    constant,
    define,
    observe,
    observed,
    unpack,
    update,
    use_helper,
    variable,
)

RANGES = rules("""
    range($DIGIT % 3); range($size % 3); range(min($size, 2)); range(-3, $size % 3 - 3)
    range(1, $size, 8); range($size - 1, -1, -8); range($size, $size + 1); range(1)
    range(tl.cdiv($size, 16)); range($size // 16); range($size.to(tl.int64) % 3)
    tl.range($size % 4, -1, step=-2); tl.range(0, $size, 16, num_stages=2)
    tl.range(2, step=$POSITIVE); tl.range($size % 3, loop_unroll_factor=1); range(2, 0)
    range(2147483646, 2147483647); tl.range(-1, arg2=$size % 2); range(level)""")


STATIC = rules("$DIGIT % 3; -3, -1; 1, -2, -2; level; 1; pair - 1, step=2")


def block(scope, count):
    lines = []
    while count > 0:
        choices = STATEMENTS + EFFECTS * (not scope.pure) + NESTED * (scope.depth < 2)
        new = scope.pick(choices)(scope) or []
        lines, count = lines + new, count - bool(new)
    return lines


def indented(lines):
    return [f"    {it}" for it in lines]


def _body(scope, carried, own_mask=False):
    scope.depth += 1
    lines = []
    plain = [k for k, it in scope.indices.items() if not it.masked and it.shape == ROW]
    if own_mask and plain and scope.chance(0.5):  # a mask that ends with the block
        name = scope.pick(plain)
        lines.append(f"{name}_ok = {name} % 2 == 0")
        scope.indices[name] = scope.indices[name]._replace(masked=True)
    lines += block(scope, scope.pick([1, 1, 2, 3])) + update(scope, carried)
    return indented(lines + (swap(scope) or []))


def _carrying(nested):
    """Around a block that assigns to a variable, which is then observed."""

    def statement(scope):
        (first,) = variable(scope)
        name = first.split()[0]
        return [first, *nested(scope, name), *observed(scope, name)]

    return statement


@_carrying
def branch(scope, carried):
    lines = []
    for word in scope.pick([["if"], ["if", "else"], ["if", "elif", "else"]]):
        rule = scope.pick(["$bool", "$edge", "$BOOL"])
        test = "" if word == "else" else " " + expand(scope, rule, SCALAR, 1)
        own_mask = word == "if" and rule != "$BOOL"
        lines += [f"{word}{test}:", *_body(scope.inner(), carried, own_mask)]
    return lines


@_carrying
def loop(scope, carried):
    name, inner, first = scope.fresh("i"), scope.inner(may_return=False), []
    how = scope.pick(["range", "range", "range", "static", "while", "blocks"])
    if how == "static":
        inner.constants[name] = "int"
        head = expand(scope, f"for {name} in tl.static_range({scope.pick(STATIC)}):")
        return [head, *_body(inner, carried)]
    inner.values[name] = Value("int", SCALAR)
    if how == "while":
        head = [f"{name} = 0", expand(scope, f"while {name} < $size % 3:")]
        return [*head, *_body(inner, carried, True), f"    {name} += 1"]
    if how == "blocks" and not scope.depth:
        size = scope.pick(scope.sizes)
        counted, first = f"range(0, {size}, BLOCK)", new_index(inner, name, Bound(size))
    else:
        counted = expand(scope, scope.pick(RANGES))
    first += observed(inner, expand(inner, f"({name} - 2) * $SIGNED // 2"))
    return [f"for {name} in {counted}:", *indented(first), *_body(inner, carried, True)]


def leave(scope):
    if scope.may_return and scope.chance(0.4):
        return [expand(scope, "if $test and $test:", SCALAR, 1), "    return"]


STATEMENTS = [define] * 4 + [new_index, use_helper, choose_tensor] * 2
STATEMENTS += [constant, unpack, update, narrow_mask, view, swap, leave]
EFFECTS = [observe] * 10 + [write] * 2 + [read]
NESTED = [branch, loop]
