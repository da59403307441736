"""A random template: helpers, kernels and `launch()`."""

import re

from .accesses import new_index
from .blocks import block, indented
from .expressions import exact, expand, value
from .grammar import rules
from .scope import SCALAR, Bound, Helper, Index, Scope, Tensor, Value
from .statements import define, some_value

MATRIX = (Bound("rows"), Bound("cols"))
TENSORS = {
    "x": Tensor(MATRIX, "dtype"),
    "w": Tensor(MATRIX, "dtype"),
    "t": Tensor(MATRIX[::-1], "dtype"),
    "y": Tensor(MATRIX, "dtype", writable=True),
    "z": Tensor(MATRIX, "int32", writable=True),
    "buffer": Tensor((Bound("2"), Bound("2")), "float32", writable=True),
}
SHADOWED = rules("cols; cols; rows; x; w; x_stride_rows; t_stride_cols; scale; flag")
FILL = """
@triton.jit
def fill():
    lane = tl.arange(0, 32)
    lane_ok = lane < cols
    store(y[tl.program_id(0), lane], lane)
    store(buffer[tl.arange(0, 2)[:, None], tl.arange(0, 2)[None, :]], 1.5)
"""
# Python's expressions. `cols` and `rows` only shrink, so that indices stay in bounds.
HOST = {
    "int": rules("""
        $SIGNED; 1; $size; ($SIGNED - $size) $divide $POSITIVE; $size $divide -3
        $size * $SIGNED + $size; cdiv($size, $POSITIVE); $size if $BOOL else $INT
        next_power_of_2($size); $INT; $size - $size; max($size, $EDGE)"""),
    "float": rules("$REAL; $REAL; scale * $REAL; $size / 3; -$size % 2.5; $size**-0.5"),
    "bool": rules("$TRUTH; $BOOL; $size $compare $EDGE; $size % $POSITIVE == 0"),
    "cols": rules("1; max(cols - 1, 1); min(cols, $size); cdiv(cols, 2); min(cols, 5)"),
    "rows": rules("1; max(rows - 1, 1); min(rows, $size)"),
    "depth": rules("cols; rows; $POSITIVE; depth + 1; $size % 5 + 1"),
    "width": rules("2; 3; cols + 1; $size % 3 + 2; 8"),
}
REBOUND = {
    "x": rules("w; t.T; y"),
    "w": rules("x; t.T"),
    "t": rules("x.T; w.T"),
    "mode": ['"float16"', '"plain"'],
    "BLOCK": rules("4; 16"),
    "level": rules("0; 2; rows % 3"),
    "flag": HOST["bool"],
    "scale": HOST["float"],
}


def template(random):
    outer = Scope(random, tensors=dict(TENSORS))
    outer.sizes = dict.fromkeys(["rows", "cols", "depth", "width"])
    outer.values = dict.fromkeys([*outer.sizes, "area"], Value("int", SCALAR))
    outer.values["scale"] = Value("float", SCALAR)
    outer.constants = dict(flag="bool", level="int", pair="int", BLOCK="int")
    variables, launch = _variables(outer)
    host = outer.inner()
    functions = [_helper(outer) for _ in range(random.randint(1, 3))]
    kernels = [outer.fresh("kernel") for _ in range(outer.pick([1, 1, 2]))]
    for name in kernels:
        scope = outer.inner(may_return=True)
        lines = new_index(scope, "0", Bound("cols")) + block(scope, 16 // len(kernels))
        functions.append(_function(f"{name}()", lines))
    used = set(re.findall(r"\w+", "".join(functions)))
    for name in kernels + kernels[:1] * outer.chance(0.5):
        for _ in range(random.randint(0, 2)):
            launch += _assignment(host, *outer.pick(variables.items()))
        launch.append(_launch(host, name, variables | REBOUND, used))
    return "\n".join([FILL, *functions, "def launch():", *indented(launch), ""])


def _function(head, lines):
    return "\n".join(["@triton.jit", f"def {head}:", *indented(lines), ""])


def _variables(outer):
    """The rules for what `launch()` may assign to, and its first lines."""
    before = outer.inner(sizes=dict.fromkeys(["rows", "cols", "depth"]))
    lines = [
        expand(before, f"width = {outer.pick(HOST['width'])}"),
        "buffer = scratch(2, width, dtype=float32)",
        "fill[rows]()",
    ]
    variables = {it: HOST[it] for it in outer.sizes}
    for _ in range(outer.random.randint(2, 5)):
        kind = outer.pick(["int", "int", "float", "bool"])
        name = outer.fresh(outer.pick(["n", "n", "N"]))
        variables[name] = HOST[kind]
        if name.islower() and kind == "int":
            variables[name] = [*HOST[kind], "$size * 2**31"]
        lines += _assignment(outer, name, variables[name], first=True)
        if name.isupper():
            outer.constants[name] = kind
        else:
            outer.values[name] = Value(kind, SCALAR)
    return variables, lines


def _assignment(scope, name, choices, first=False):
    one, other = (expand(scope, f"{name} = {scope.pick(choices)}") for _ in range(2))
    if scope.chance(0.7):
        return [one]
    test = expand(scope, f"if {scope.pick(HOST['bool'])}:")
    return [
        test,
        f"    {one}",
        *["else:", f"    {other}"] * (first or scope.chance(0.5)),
    ]


def _launch(scope, kernel, choices, used):
    names = [it for it in choices if it in used and scope.chance(0.15)]
    keywords = [expand(scope, f"{it}={scope.pick(choices[it])}") for it in names]
    keywords += [f'name="{scope.fresh("copy")}"'] * scope.chance(0.5)
    keywords += ["num_warps=1"] * scope.chance(0.3)
    return f"{kernel}[{scope.pick(['1', '1', 'min(rows, 2)'])}]({', '.join(keywords)})"


def _helper(outer):
    scope, parameters = outer.inner(pure=outer.chance(0.6)), {}
    shadows = list({outer.pick(SHADOWED): 0 for _ in range(outer.random.randint(0, 2))})
    for name in shadows:
        scope.hide(name)
    for _ in range(outer.random.randint(1, 3)):
        name = shadows.pop() if shadows and outer.chance(0.7) else outer.fresh("q")
        if outer.chance(0.3):
            parameters[name] = outer.pick(MATRIX)
            scope.indices[name] = Index(parameters[name], SCALAR, False)
            scope.constants[name] = "parameter"
        else:
            parameters[name] = scope.values[name] = some_value(outer)
    if outer.chance(0.5):  # a constant, or not, as the caller has it
        name = outer.fresh("q")
        parameters[name], scope.constants[name] = expand(outer, "$SIGNED"), "parameter"
    lines = [line for name in shadows for line in define(scope, name)]
    lines += block(
        scope.inner(depth=1) if outer.chance(0.2) else scope, outer.pick([0, 0, 1, 3])
    )
    count = outer.pick([1, 1, 1, 2] + [0] * (bool(lines) and not scope.pure))
    results = tuple(some_value(outer) for _ in range(count))
    if scope.pure and outer.chance(0.2):  # which Triton may make a tensor
        results, lines = (Value("parameter", SCALAR),), [
            *lines,
            expand(scope, "return $INT"),
        ]
    elif results:
        lines += _returns(scope, results)
    name = outer.fresh("helper")
    outer.helpers[name] = Helper(parameters, results, scope.pure)
    head = [f"{k}={it}" if type(it) is str else k for k, it in parameters.items()]
    return _function(f"{name}({', '.join(head)})", lines)


def _returns(scope, results):
    early = scope.chance(0.25)  # then both have the same types
    casts = [f".to({exact(scope, it.kind)})" * early for it in results]

    def line():
        pairs = zip(results, casts, strict=True)
        return "return " + ", ".join(value(scope, *it[:2], 2) + to for it, to in pairs)

    return [expand(scope, "if $test:", SCALAR, 1), f"    {line()}"] * early + [line()]
