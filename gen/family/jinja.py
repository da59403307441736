"""Renders templates strictly, and says where one is at fault."""

import functools
import re
import traceback
from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2.ext import Extension

from kernfit.errors import UserError
from kernfit.family.loading import KERNELS


class AutoIndent(Extension):
    """A `{{ ... }}` alone on its line indents all the lines that it gives."""

    def preprocess(
        self, source: str, name: str | None, filename: str | None = None
    ) -> str:
        def indented(it: re.Match[str]) -> str:
            return f"{it[1]}{{{{ ({it[2]}) | string | trim | indent({len(it[1])}) }}}}"

        return re.sub(r"(?m)^( +)\{\{((?:(?!\}\}).)*)\}\}$", indented, source)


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
def environment(folder: Path) -> jinja2.Environment:
    """Looks in a family's folder, then in `_shared` beside it, then in the built-in one."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_roots(folder), "utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        extensions=[AutoIndent],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(folder: Path, template: str, context: dict[str, Any]) -> str:
    try:
        return environment(folder).get_template(template).render(context)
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


def locate(folder: Path, template: str, text: str) -> str:
    """The template and line where this text first stands, outside comments."""
    pattern = re.compile(rf"(?<![\w.]){re.escape(text)}" + r"\b" * text[-1:].isalnum())
    for path in [folder / template, *template_files(folder)]:
        for number, line in enumerate(path.read_text("utf-8").split("\n"), 1):
            if pattern.search(line.partition("#")[0]):
                return f"{path}:{number}"
    return str(folder / template)


def template_files(folder: Path) -> list[Path]:
    return [path for root in _roots(folder) for path in sorted(root.glob("*.jinja"))]


def _roots(folder: Path) -> list[Path]:
    shared = folder.parent / "_shared"
    return list(dict.fromkeys([folder, shared, shared / "kernels", KERNELS]))
