"""black, for the files around the kernels."""

import black


def formatted(source: str) -> str:
    return black.format_str(source, mode=black.Mode({black.TargetVersion.PY311}))
