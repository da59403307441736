"""No committed kernel has the loops that Triton 3.6 and 3.7 compile wrongly: see docs/design.md."""

import ast
import functools

import pytest
from conftest import ROOT

# A sweep sets these anew in each turn, or in none.
HARMLESS = {
    f"{kernel}: {it}"
    for kernel in ("sweep", "isolated_sweep")
    for it in ("sequence", "start", "stop", "earliest", "latest")
}
HARMLESS.add("backward_sweeps: count")  # which each address rests on too


def names(node, context=ast.Load):
    found = (it for it in ast.walk(node) if isinstance(it, ast.Name))
    return {it.id for it in found if isinstance(it.ctx, context)}


@functools.cache
def module(path):
    """Its own functions in Triton or Gluon, and the file and name of what it imports."""
    own, imported = {}, {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef):
            if any(".jit" in ast.unparse(it) for it in node.decorator_list):
                own[node.name] = node
        elif isinstance(node, ast.ImportFrom) and node.level and node.module:
            home = path.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
            imported |= {it.asname or it.name: (home, it.name) for it in node.names}
    return own, {name: it for name, it in imported.items() if it[0].exists()}


@functools.cache
def bounding_places(path, name):
    """The positions and names of a function's parameters that the bounds of a loop rest on."""
    own, imported = module(path)
    if name not in own:
        return bounding_places(*imported[name]) if name in imported else set()
    used = bounding(path, own[name].body)
    parameters = enumerate(it.arg for it in own[name].args.args)
    return {place for pair in parameters if pair[1] in used for place in pair}


def bounding(path, body):
    """The variables that the bounds of a loop rest on, in these statements or in what they call."""
    nodes, found = [it for statement in body for it in ast.walk(statement)], set()
    for call in (it for it in nodes if isinstance(it, ast.Call)):
        name = ast.unparse(call.func)
        places = (
            range(3) if name in ("range", "tl.range") else bounding_places(path, name)
        )
        given = [*enumerate(call.args), *((it.arg, it.value) for it in call.keywords)]
        found.update(*(names(it) for place, it in given if place in places))
    for node in reversed(
        sorted(
            (it for it in nodes if isinstance(it, ast.Assign | ast.AugAssign)),
            key=lambda it: it.lineno,
        )
    ):
        if names(node, ast.Store) & found:
            found |= names(node)
    return found


def carried_bounds(path):
    for function in module(path)[0].values():
        for loop in (it for it in ast.walk(function) if isinstance(it, ast.For)):
            earlier = {it.arg for it in function.args.args} | {
                it.id
                for it in ast.walk(function)
                if isinstance(it, ast.Name) and it.lineno < loop.lineno
            }
            carried = earlier & names(ast.Module(loop.body, []), ast.Store)
            yield from (
                f"{function.name}: {it}" for it in carried & bounding(path, loop.body)
            )


def test_no_loop_is_bounded_by_what_an_outer_one_carries():
    paths = ROOT.glob("generated/[a-z]*/*.py")
    assert {it for path in paths for it in carried_bounds(path)} <= HARMLESS


@pytest.mark.parametrize(
    "bounds, found", [("first, first + 3", ["kernel: done"]), ("3", [])]
)
def test_such_a_loop_is_found_in_a_helper(tmp_path, bounds, found):
    (path := tmp_path / "kernels.py").write_text(f"""
@triton.jit
def helper(x, first):
    for step in range({bounds}):
        tl.store(x + step, first)

@triton.jit
def kernel(x, n):
    done = 0
    for _ in range(n):
        start = 2 * done
        helper(x, start)
        done += 3
""")
    assert list(carried_bounds(path)) == found
