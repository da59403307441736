"""The Python modules that a family brings into a package, and what they import of it."""

import ast
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernfit.errors import UserError
from kernfit.family.loading import Source
from kernfit.family.reading import read_source, too_deep_for_python

NOT_COPIED = ("__init__.py", "family.py", "reference.py")
_parsed = functools.lru_cache(maxsize=512)(ast.parse)


class Import(NamedTuple):
    """`from ..a.b import c` has the parts a, b and c. One inside a `try` is optional."""

    place: str
    parts: tuple[str, ...]
    optional: bool

    @property
    def family(self) -> str:
        """The family that it names, if there is one of this name."""
        through_ops = self.parts[0] == "ops" and len(self.parts) > 1
        return self.parts[through_ops].removesuffix("_backward")


def copied_modules(source: Source) -> list[Path]:
    files = [] if source.is_backward else sorted(source.folder.glob("*.py"))
    return [it for it in files if it.name not in NOT_COPIED]


def read_module(path: Path) -> tuple[str, ast.Module]:
    """A broken module must not replace one that works. The tree is shared: do not change it."""
    text = read_source(path)
    try:
        return text, _parsed(text)
    except SyntaxError as problem:
        raise UserError(f"{path}:{problem.lineno}: {problem.msg}") from None
    except (RecursionError, MemoryError):  # the latter of the parser's own stack
        raise too_deep_for_python(path) from None


def package_imports(source: Source) -> Iterator[Import]:
    """What the family's modules import from the rest of the package."""
    for path in copied_modules(source):
        nodes = list(ast.walk(read_module(path)[1]))
        tries = [it for it in nodes if isinstance(it, ast.Try) and it.handlers]
        tried = {statement for it in tries for statement in it.body}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                module = node.module.split(".") if node.module else []
                for it in node.names:
                    place = f"{path}:{node.lineno}"
                    yield Import(place, (*module, it.name), node in tried)


def with_dependencies(
    names: Iterable[str], families: Mapping[str, Source]
) -> list[str]:
    """These families, and all that they import, directly or not."""
    found = list(names)
    for name in found:  # which grows on the way
        for it in package_imports(families[name]) if len(found) < len(families) else ():
            if it.family in families and it.family not in found and not it.optional:
                found.append(it.family)
    return found
