"""What the kernels need of a machine. Reading this imports neither torch nor triton."""

import importlib.util
import re
import sys

OLDEST_TORCH, OLDEST_TRITON, NEWEST_TRITON = (2, 11), (3, 6), (3, 9)
LEAST_CAPABILITY = 80


def missing() -> str | None:
    """What is lacking, as far as can be told without importing it."""
    if sys.platform != "linux":
        return f"kernfit's kernels need Linux, as Triton does; this is {sys.platform}"
    if importlib.util.find_spec("triton") is None:
        return (
            "kernfit's kernels need Triton, which is not installed. A GPU build of torch "
            "brings its own; beside a CPU build, run `pip install triton`"
        )
    return None


def check() -> None:
    if problem := missing():
        raise ImportError(problem)
    torch, triton = (
        importlib.import_module(it).__version__ for it in ("torch", "triton")
    )
    if release(torch) < OLDEST_TORCH:
        raise ImportError(
            f"torch is {torch}; kernfit needs {dotted(OLDEST_TORCH)} or later"
        )
    if not OLDEST_TRITON <= release(triton) <= NEWEST_TRITON:
        raise ImportError(
            f"Triton is {triton}; kernfit needs {dotted(OLDEST_TRITON)} "
            f"to {dotted(NEWEST_TRITON)}"
        )


def release(version: str) -> tuple[int, ...]:
    """Its major and minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
