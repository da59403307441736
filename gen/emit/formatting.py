"""black, a statement at a time.

Variants of a family share most of their statements, so remembering each one's form
makes formatting several times faster than running black on whole files.
"""

import functools

import black

WIDTH = 88


@functools.lru_cache(maxsize=1 << 16)
def formatted(source: str, indent: str = "") -> str:
    """Whole statements, as black would have them at this indentation."""
    mode = black.Mode({black.TargetVersion.PY311}, WIDTH - len(indent))
    lines = black.format_str(source, mode=mode).splitlines(keepends=True)
    return "".join(indent + line if line.strip() else line for line in lines)


def formatted_header(header: str, indent: str) -> str:
    """The lines that open a block, up to its colon."""
    before = "if 1:\n    pass\n" * header.startswith("elif ")
    lines = formatted(f"{before}{header}\n    pass\n", indent).splitlines(keepends=True)
    return "".join(lines[before.count("\n") : -1])
