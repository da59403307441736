"""Which template file a function was written in."""

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path

from kernfit.family.jinja import environment
from kernfit.specialize.syntax import source_lines

_NAMED = re.compile(r"""\{%-?\s*(?:include|import|from|extends)\s+["']([^"']+)["']""")
_DEFINITION = re.compile(r"(?m)^[ \t]*def ((?:\w|\{\{.*?\}\})+)\(")


class Origins:
    """Of some templates. A name that several files define is that of the likest text."""

    def __init__(self, templates: Iterable[tuple[Path, str]]) -> None:
        self.files = {k: it for each in templates for k, it in _reached(*each).items()}

    def comment(self, function: ast.FunctionDef) -> str:
        written: ast.FunctionDef = vars(function)["written"]
        own = {it.strip() for it in source_lines(written)}
        found = [
            (len(own & lines), path)
            for path, (names, lines) in self.files.items()
            if names.fullmatch(written.name)
        ]
        return f"# {max(found)[1]}" if found else ""


def _reached(
    folder: Path, template: str
) -> dict[str, tuple[re.Pattern[str], set[str]]]:
    """The files that a template may draw on, by their paths below `templates/`."""
    jinja, files, names = environment(folder), {}, [template]
    assert jinja.loader
    for name in names:  # which grows on the way
        try:
            text, path, _ = jinja.loader.get_source(jinja, name)
        except LookupError:
            continue  # named in a branch that is not taken
        names += [it for it in _NAMED.findall(text) if it not in names]
        parts = Path(str(path)).parts
        below = parts[len(parts) - parts[::-1].index("templates") :]
        files["/".join(below)] = _outline(text)
    return files


@functools.cache
def _outline(text: str) -> tuple[re.Pattern[str], set[str]]:
    """A pattern for the names that it defines, and its lines."""
    names = (re.sub(r"\{\{.*?\}\}", r"\\w*", it) for it in _DEFINITION.findall(text))
    return re.compile("|".join(names)), {it.strip() for it in text.split("\n")}
