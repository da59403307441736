"""Prints specialized functions, with their comments and blank lines."""

import ast
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from kernfit.emit.filling import UNFORMATTED, WIDTH, filled
from kernfit.specialize.linking.definitions import GLUON_MODULES, HOST_HELPERS
from kernfit.specialize.nodes import mentions
from kernfit.specialize.syntax import Note, drop_heading, is_docstring, remark, remarked

CHECK = "check_named"  # in a package's `__init__.py`


def module_text(
    functions: Sequence[ast.FunctionDef], origin: Callable[[ast.FunctionDef], str]
) -> str:
    """The functions, of which `launch` is the last, below their imports."""
    used = {it for function in functions for it in mentions(function)}
    texts = ("".join(_definition(it, origin)) for it in functions)
    return imports(used, {}) + "".join(f"\n\n{it}" for it in texts)


def imports(
    used: Collection[str], more: Mapping[str, Collection[str]], check: str = ""
) -> str:
    """Of the names that a module uses. `more` has some by the module that they are from.

    `check` is a call of `CHECK` to make after them.
    """
    absolute = ["import triton\n"] * ("triton" in used)
    absolute += ["import triton.language as tl\n"] * ("tl" in used)
    if ("triton" in used or "gluon" in used) and "tl" not in used:
        absolute += [
            "import triton.language as tl  # noqa: F401 - for the interpreter\n"
        ]
    origins = {
        "..": [CHECK] * bool(check),
        ".._shared.arithmetic": [it for it in HOST_HELPERS if it in used],
        ".._shared.gluon": [it for it in GLUON_MODULES if it in used],
        **more,
    }
    relative = "".join(
        _import_from(module, names)
        for module, names in sorted(origins.items(), key=_far_to_near)
        if names
    )
    switches = UNFORMATTED + "# isort: off\n" * bool(more)
    return switches + "\n".join(filter(None, ["".join(absolute), relative, check]))


def _import_from(module: str, names: Collection[str]) -> str:
    start, listed = f"from {module} import", ", ".join(sorted(names))
    line = f"{start} {listed}"
    return filled(f"{start} ({listed})") if len(line) > WIDTH else f"{line}\n"


def _far_to_near(origin: tuple[str, object]) -> tuple[bool, str]:
    return not origin[0].startswith(".."), origin[0]


def _definition(
    function: ast.FunctionDef, origin: Callable[[ast.FunctionDef], str]
) -> Iterator[str]:
    for it in function.decorator_list:
        yield _remarked(f"@{ast.unparse(it)}", origin(function), "")
    yield filled(_header(function))
    yield from _lines(_returning(function.body), "    ")


def _returning(body: Sequence[ast.stmt]) -> Sequence[ast.stmt]:
    """With `return value` for a last `x = value` and `return x`."""
    match body:
        case [
            *before,
            ast.Assign([ast.Name(x)], value) as last,
            ast.Return(ast.Name(y)),
        ]:
            if x == y and not remark(body[-1]):
                return [*before, remarked(ast.Return(value), remark(last))]
    return body


def _header(function: ast.FunctionDef) -> str:
    return f"def {function.name}({ast.unparse(function.args)}):"


def _tidy(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Without the comments of paragraphs that lost all their code."""
    kept: list[ast.stmt] = []
    for statement in [*body, Note()]:
        if isinstance(statement, Note) and not statement.text:
            drop_heading(kept)
            if not kept or isinstance(kept[-1], Note):
                continue
        kept.append(statement)
    return kept[:-1]


def _lines(body: Sequence[ast.stmt], indent: str) -> Iterator[str]:
    for statement in _tidy(body) or [ast.Pass()]:
        if isinstance(statement, Note):
            yield f"{indent}{statement.text}\n" if statement.text else "\n"
        elif isinstance(statement, ast.If):
            yield from _branches(statement, indent, "if")
        elif isinstance(statement, ast.For | ast.While):
            shell = copy.copy(statement)
            shell.body, shell.lineno = [], 0
            yield _remarked(ast.unparse(shell).strip(), remark(statement), indent)
            yield from _lines(statement.body, indent + "    ")
        elif isinstance(statement, ast.FunctionDef):
            yield filled(_header(statement), indent)
            yield from _lines(statement.body, indent + "    ")
        elif is_docstring(statement):
            text = ast.unparse(ast.Module([statement], []))
            yield "".join(f"{it.rstrip()}\n" for it in (indent + text).split("\n"))
        else:
            vars(statement).setdefault("lineno", 0)
            yield _remarked(_bare(statement), remark(statement), indent)


def _bare(statement: ast.stmt) -> str:
    """Without the parentheses that `ast` puts around a tuple."""
    value = getattr(statement, "value", None)
    text = ast.unparse(statement)
    if isinstance(value, ast.Tuple) and len(value.elts) > 1:
        whole = ast.unparse(value)
        return text.removesuffix(whole) + whole[1:-1]
    return text


def _branches(branch: ast.If, indent: str, keyword: str) -> Iterator[str]:
    yield _remarked(f"{keyword} {ast.unparse(branch.test)}:", remark(branch), indent)
    yield from _lines(branch.body, indent + "    ")
    match _tidy(branch.orelse):
        case []:
            pass
        case [ast.If() as chained]:
            yield from _branches(chained, indent, "elif")
        case rest:
            yield f"{indent}else:\n"
            yield from _lines(rest, indent + "    ")


def _remarked(text: str, comment: str, indent: str) -> str:
    """A comment that does not fit goes above, where it breaks no line."""
    lines, comment = filled(text, indent), comment.strip()
    if not comment:
        return lines
    if len(beside := f"{lines[:-1]}  {comment}") <= WIDTH and "\n" not in beside:
        return f"{beside}\n"
    return f"{indent}{comment}\n{lines}"
