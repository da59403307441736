"""A tuned module takes from its untuned twin the functions that tuning left alone."""

import ast
import re

from kernfit.emit.printing import imports
from kernfit.specialize.nodes import mentions

_BEFORE_DEFINITION = re.compile(r"\n\n(?=@triton\.jit|def )(?<=\n\n\n)")


def _parts(module: str) -> tuple[str, dict[str, tuple[str, set[str]]]]:
    """Its docstring, and each function's text with the names in it."""
    top, *texts = _BEFORE_DEFINITION.split(module)
    functions = {}
    for text in texts:
        (function,) = ast.parse(text).body
        assert isinstance(function, ast.FunctionDef)
        functions[function.name] = text, set(mentions(function))
    return top[: top.rindex('"""\n\n') + 5], functions


def without_repeats(tuned: str, twin: str, twin_name: str) -> str:
    (top, own), (_, theirs) = _parts(tuned), _parts(twin)
    same: set[str] = set()
    for name, (text, names) in own.items():  # each comes after those that it calls
        if theirs.get(name, [None])[0] == text and names & own.keys() <= same:
            same.add(name)
    kept = [it for name, it in own.items() if name not in same or name == "launch"]
    used = set().union(*(names for _, names in kept))
    borrowed = {twin_name: sorted(used & same)}
    return top + imports(used, borrowed) + "".join(f"\n\n{it}" for it, _ in kept)
