"""Cuts a probe that fails down to a few lines that fail in the same way."""

import ast
import re
from dataclasses import replace

ATTEMPTS = 150


def reduced(bench, probe, fault):
    """The smaller probe, and its fault."""
    attempts = iter(range(ATTEMPTS))

    def keep(smaller):
        nonlocal probe, fault
        try:
            found = next(attempts, None) is not None and bench.fault(smaller)
        except Exception:  # plain Triton needs what was cut
            return False
        if found and _cause(found) == _cause(fault):
            probe, fault = smaller, found
            return True

    pairs = zip(probe.entries, probe.calls, strict=True)
    options = [([], [it]) for it in probe.calls] + [([a], [b]) for a, b in pairs]
    any(keep(replace(probe, entries=a, calls=b)) for a, b in options)
    tree = ast.parse(probe.template)

    def cut(body, start, stop):
        removed = body[start:stop]
        body[start:stop] = [] if len(removed) < len(body) else [ast.Pass()]
        text = ast.unparse(tree) + "\n"
        if _is_safe(removed, text) and keep(replace(probe, template=text)):
            return
        body[start : start + (not _others(body))] = removed
        if len(removed) > 1:
            middle = start + len(removed) // 2
            cut(body, middle, start + len(removed))
            cut(body, start, middle)
        elif not isinstance(removed[0], ast.Pass):
            for part in ("orelse", "body"):
                inner = getattr(removed[0], part, None)
                if inner and getattr(removed[0], "name", "") != "fill":
                    cut(inner, 0, len(inner))

    for _ in range(2):
        cut(tree.body, 0, len(tree.body))
    return probe, fault


def _cause(fault):
    """A template with less in it may be refused for another reason."""
    words = re.sub(r"\(in probe.*|\d", "", fault.message, flags=re.DOTALL)
    return fault.kind, fault.kind == "differs" or words[-20:]


def _others(body):
    return not (len(body) == 1 and isinstance(body[0], ast.Pass))


def _is_safe(removed, text):
    """Memory stays filled, loops end, and an index that is used keeps its mask."""
    gone = "\n".join(map(ast.unparse, removed))
    needed = re.findall(r"^(?:(k\d+)_ok = |(i\d+) \+= )", gone, re.MULTILINE)
    uses = [
        re.search(rf"[\[ ]{a}[\],\[]" if a else f"while {b} ", text) for a, b in needed
    ]
    return "fill" not in gone and gone != "pass" and not any(uses)
