"""A function that related modules have alike stands in the first, and the others import it.

Related are the generic variants, and the variants of one entry or of entries with one name,
with their gradients and tuned modules. A function keeps the name that it has in its own
module, so what is imported depends on that module's variant alone.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from kernfit.emit.digests import function_digest
from kernfit.emit.filling import UNFORMATTED
from kernfit.emit.printing import imports
from kernfit.specialize.nodes import parts


@dataclass(frozen=True)
class Function:
    """`key` is the same for two that do the same. `uses` are the global names in it."""

    name: str
    text: str
    uses: frozenset[str]
    key: str


@dataclass(frozen=True)
class Module:
    """Each function comes after those that it calls, so `launch` is the last."""

    heading: str
    functions: list[Function]


def parsed(text: str) -> Module:
    lines, body = text.split("\n"), ast.parse(text).body
    keys: dict[str, str] = {}
    functions = []
    for before, node in zip(body, body[1:], strict=False):
        if not isinstance(node, ast.FunctionDef):
            continue
        last = len(lines) if node is body[-1] else node.end_lineno
        own = "\n".join(lines[before.end_lineno : last]).strip("\n")
        names = _outer_names(node)
        uses = {it.id for it in names}
        for it in names:
            it.id = keys.get(it.id, it.id)
        name, node.name = node.name, ""
        keys[name] = function_digest(node)
        own = own.removeprefix(UNFORMATTED).lstrip("\n")
        functions.append(Function(name, f"{own}\n", frozenset(uses), keys[name]))
    return Module("\n".join(lines[: body[0].end_lineno]), functions)


def _outer_names(function: ast.FunctionDef) -> list[ast.Name]:
    names = _names(function, [])
    local = {it.id for it in names if isinstance(it.ctx, ast.Store)}
    local |= {it.arg for it in function.args.args}
    return [it for it in names if it.id not in local]


def _names(node: ast.AST, found: list[ast.Name]) -> list[ast.Name]:
    for it in parts(node):
        if isinstance(it, ast.Name):
            found.append(it)
        elif isinstance(it, ast.FunctionDef):
            found += [ast.Name(it.name, ast.Store()), *_outer_names(it)]
        else:
            _names(it, found)
    return found


def shared(modules: Mapping[str, Module], check: str = "") -> Iterator[tuple[str, str]]:
    """Each path with its text. `check` is a statement for each to make when imported."""
    homes: dict[tuple[str, str], tuple[str, str]] = {}
    for path, module in modules.items():
        *functions, launch = module.functions
        kept, used = [launch], set(launch.uses)
        borrowed: dict[str, list[str]] = {}
        own = {}
        for it in reversed(functions):
            if it.name not in used:
                continue
            # A kernel is known by its name, to profilers too.
            key = it.key, it.name * (it.name in launch.uses)
            if key in homes:
                home, name = homes[key]
                alias = name if name == it.name else f"{name} as {it.name}"
                borrowed.setdefault(_relative(home, path), []).append(alias)
            else:
                own[key] = path, it.name
                kept.insert(0, it)
                used |= it.uses
        homes |= own
        top = f"{module.heading}\n\n{imports(used, borrowed, check)}"
        yield path, top + "".join(f"\n\n{it.text}" for it in kept)


def _relative(home: str, importer: str) -> str:
    there, here = PurePosixPath(home), PurePosixPath(importer)
    folder = "" if there.parent == here.parent else f".{there.parent}."
    return f".{folder}{there.stem}"
