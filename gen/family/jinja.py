"""Renders templates strictly, and says where one is at fault."""

import functools
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.loaders import split_template_path

from kernfit.errors import UserError
from kernfit.family.loading import KERNELS
from kernfit.family.reading import read_source, too_deep_for_python

OPENS, CLOSES = "\ue000", "\ue001"  # of private use, so in no template
MARKED = re.compile(f"{OPENS}([^{CLOSES}]*){CLOSES}")


class AutoIndent(Extension):
    """A `{{ ... }}` alone on its line indents all the lines that it gives."""

    def preprocess(
        self, source: str, name: str | None, filename: str | None = None
    ) -> str:
        def indented(it: re.Match[str]) -> str:
            return f"{it[1]}{{{{ ({it[2]}) | string | trim | indent({len(it[1])}) }}}}"

        return re.sub(r"(?m)^( +)\{\{((?:(?!\}\}).)*)\}\}$", indented, source)


class Origins(Extension):
    """Marks each piece of a template's text with its file and line."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        def mark(line: int) -> str:
            return f"{OPENS}{stream.filename}:{line}{CLOSES}"

        for token in stream:
            if token.type == "variable_begin":
                yield Token(token.lineno, "data", mark(token.lineno))
            elif token.type == "data":
                lines = enumerate(token.value.split("\n"), token.lineno)
                marked = (_before_text(it, mark(number)) for number, it in lines)
                token = Token(token.lineno, "data", "\n".join(marked))
            yield token


def _before_text(line: str, mark: str) -> str:
    text = line.lstrip()
    return line.removesuffix(text) + mark + text if text else line


class Symbol:
    """A name whose value the variant does not fix. Jinja can only print it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    def _refuse(self, *_: object) -> Any:
        raise jinja2.UndefinedError(
            f"{self.name!r} is not fixed in this variant; "
            "test it with Python's `if`, which is removed where it is fixed"
        )

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = _refuse


class Number(int):
    """A fixed size or knob. It prints as its name, which a launch may rebind."""

    name: str

    def __new__(cls, name: str, value: int) -> Self:
        number = super().__new__(cls, value)
        number.name = name
        return number

    def __str__(self) -> str:
        return self.name


@functools.cache
def environment(folder: Path, marked: bool = False) -> jinja2.Environment:
    """Looks in a family's folder, then in `_shared` beside it, then in the built-in one."""
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(functools.partial(_load, folder)),
        undefined=jinja2.StrictUndefined,
        extensions=[AutoIndent, Origins] if marked else [AutoIndent],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _load(folder: Path, name: str) -> tuple[str, str, Callable[[], bool]] | None:
    """A template's text, its path, and a test of whether it is unchanged."""
    paths = (it.joinpath(*split_template_path(name)) for it in _roots(folder))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return None
    written = path.stat().st_mtime_ns
    return (
        read_source(path),
        str(path),
        lambda: path.is_file() and path.stat().st_mtime_ns == written,
    )


def render(folder: Path, template: str, context: dict[str, Any]) -> str:
    try:
        return environment(folder).get_template(template).render(context)
    except UserError:
        raise
    except RecursionError:
        raise too_deep_for_python(folder / template) from None
    except Exception as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        places = [
            f"{it.filename}:{it.lineno}"
            for it in frames
            if it.filename.endswith(".jinja")
        ]
        cause = str(problem).split("\n")[0]
        if isinstance(problem, jinja2.TemplateNotFound):
            cause = f"no template {problem.name}"
        raise UserError(f"{places[-1] if places else folder}: {cause}") from problem


def origin(
    folder: Path, template: str, context: dict[str, Any], line: int
) -> str | None:
    """The template and line that a line of the rendered text comes from.

    The marks could change what a template computes from its macros' text, so they go into
    a second rendering, which counts only if it has the same lines.
    """
    try:
        marked = environment(folder, True).get_template(template).render(context)
    except Exception:
        return None
    lines, plain = marked.split("\n"), render(folder, template, context).split("\n")
    if len(lines) != len(plain) or not 0 < line <= len(lines):
        return None
    leading = re.match(rf"\s*({MARKED.pattern}\s*)*", lines[line - 1])
    places = MARKED.findall(leading[0])[-1:] if leading else []
    return next(iter(places + MARKED.findall(lines[line - 1])), None)


def locate(folder: Path, template: str, text: str) -> str:
    """The template and line where this text first stands, outside comments."""
    pattern = re.compile(rf"(?<![\w.]){re.escape(text)}" + r"\b" * text[-1:].isalnum())
    for path in [folder / template, *template_files(folder)]:
        for number, line in enumerate(read_source(path).split("\n"), 1):
            if pattern.search(line.partition("#")[0]):
                return f"{path}:{number}"
    return str(folder / template)


def template_files(folder: Path) -> list[Path]:
    return [path for root in _roots(folder) for path in sorted(root.glob("*.jinja"))]


def _roots(folder: Path) -> list[Path]:
    shared = folder.parent / "_shared"
    return list(dict.fromkeys([folder, shared, shared / "kernels", KERNELS]))
