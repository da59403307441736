"""Breaks a long statement into filled lines.

A kernel has dozens of arguments, and black would give each a line. Here the breaks are
chosen together, for few lines that end at the loosest joints.
"""

import functools
import math
import re
from typing import NamedTuple

WIDTH = 110
UNFORMATTED = "# fmt: off\n"  # keeps a user's formatter from editing such a file

# What a break costs. One before any other operator costs `_TIGHT`.
_LINE, _LEVEL, _TIGHT, _OVERFLOW = 40, 22, 18, 1000
_BEFORE = {"if": 4, "else": 4, "or": 5, "and": 6, "|": 7, "&": 8, "+": 10, "-": 10}
_AFTER = {",": 0, ":": 300, "(": 12, "[": 12, "{": 12}

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_TOKEN = re.compile(rf"""{_STRING}|[][(){{}},:]| +|[^][(){{}},:'" ]+|.""")
_OPERATOR = re.compile(r"[-+*/%@&|^<>=!]+|if|else|or|and|in")
_PARTS = re.compile(r"(return |if |elif |while |[\w, ]+ \S*= )(.*?)(:?)")
# `ast` puts these around the later operands of `and` and `or`, where they say nothing.
_NEEDLESS = re.compile(
    r"( and | or )\((not \w+|[\w *%]+ (?:[<>]=?|[=!]=) \w+)\)(?= and | or | if | else |[:,)]|$)"
)


class _Break(NamedTuple):
    position: int
    depth: int
    cost: int


@functools.lru_cache(maxsize=1 << 16)
def filled(statement: str, indent: str = "", power: int = 1) -> str:
    """A statement or a block's header that `ast` or `repr` spelled on one line.

    The cost of a break grows with this `power` of the number of brackets around it.
    """
    text = _spelled(statement)
    if len(indent + text) <= WIDTH:
        return f"{indent}{text}\n"
    forms = [_broken(text, indent, 0, power)]
    if parts := _PARTS.fullmatch(text):
        forms.append(_broken("{}({}){}".format(*parts.groups()), indent, 1, power))
    return min(forms, key=lambda it: it[0])[1]


def filled_item(item: str) -> str:
    """Of a table, whose inner items stay whole where they can."""
    return filled(f"{item},", "    ", 3)


def _spelled(text: str) -> str:
    """With double quotes, and without the parentheses of `a and (not b)`."""
    pieces = re.split(f"({_STRING})", text)
    for i, it in enumerate(pieces):
        if i % 2 and '"' not in it:
            pieces[i] = f'"{it[1:-1]}"'
    return _NEEDLESS.sub(_opened, text) if len(pieces) == 1 else "".join(pieces)


def _opened(match: re.Match[str]) -> str:
    looser = {"and", "or", "if"}.intersection(match[2].split())
    return match[0] if looser else match[1] + match[2]


def _breaks(text: str) -> list[_Break]:
    """Where a line may begin: inside brackets, at an operator or after a separator."""
    found, depth, last = [], 0, ""
    for match in _TOKEN.finditer(text):
        token, start = match[0], match.start()
        if token.isspace():
            continue
        if depth and token not in ")]},":
            if last in _AFTER and (last != ":" or text[start - 1] == " "):
                found.append(_Break(start, depth, _AFTER[last]))
            elif text[start - 1] == " " and _OPERATOR.fullmatch(token):
                if text[match.end()] == " ":
                    found.append(_Break(start, depth, _BEFORE.get(token, _TIGHT)))
        depth += (token in "([{") - (token in ")]}")
        last = token
    return found


def _broken(text: str, indent: str, added: int, power: int) -> tuple[float, str]:
    """The cheapest lines, and their cost. `added` counts the parentheses put around it."""
    points = [_Break(0, 0, 0), *_breaks(text), _Break(len(text), 0, 0)]
    header = text.endswith(":")  # its further lines stand clear of its body
    margins = [len(indent) + 4 * (it.depth and it.depth + header) for it in points]
    costs, ends = [math.inf] * (len(points) - 1) + [0.0], [0] * len(points)
    for i in reversed(range(len(points) - 1)):
        start, shallowest = points[i], points[i].depth
        for j, end in enumerate(points[i + 1 :], i + 1):
            spare = WIDTH - margins[i] - (end.position - start.position)
            spare += text[end.position - 1] == " "
            if spare < 0 and j > i + 1:
                break
            cost = (
                costs[j]
                + _LINE
                + end.cost
                + _LEVEL * max(0, end.depth - added) ** power
            )
            cost += _OVERFLOW * max(0, -spare)
            # A line that leaves a bracket should not go on to open the next.
            cost += _LEVEL * (shallowest < min(start.depth, end.depth))
            if cost <= costs[i]:
                costs[i], ends[i] = cost, j
            shallowest = min(shallowest, end.depth)
    lines, i = [], 0
    while i < len(points) - 1:
        piece = text[points[i].position : points[ends[i]].position]
        lines.append(f"{' ' * margins[i]}{piece.rstrip()}\n")
        i = ends[i]
    return costs[0] + added * (_LEVEL + 3), "".join(lines)
