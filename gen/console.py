"""Terminal output. Text is never read as markup, as much of it is the user's."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress
from rich.table import Table


def _console(stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(
        stderr=stderr, width=width, markup=False, highlight=False, emoji=False
    )


def show(item: object) -> None:
    _console(False).print(item, soft_wrap=isinstance(item, str))


def errors() -> Console:
    return _console(True)


def warn(text: str) -> None:
    errors().print(f"warning: {text}", soft_wrap=True)


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each step ends: a bar, or in a log a line a step."""
    console, count = errors(), itertools.count(1)
    if not console.is_terminal:
        yield lambda step: console.print(
            f"[{next(count)}/{total}] {step}", soft_wrap=True
        )
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda _: bar.advance(task)


def table(*columns: str) -> Table:
    result = Table(box=None, pad_edge=False)
    for column in columns:
        result.add_column(column, overflow="fold")
    return result
