"""Finds a race that Triton's pipeliner can put into a kernel for Hopper.

Loaded tiles wait in a ring of buffers, which needs a spare one if a `wgmma` product may
still be reading when the next load starts. Triton leaves out the spare if the tile is also
read into registers, by a sum or a small product. The result is then wrong now and then.
"""

import functools
import re
from dataclasses import dataclass

OPERATION = re.compile(r"^ *(?:(%[\w.]+)(?::\d+)? = )?ttn?g\.(\w+)(.*)$", re.MULTILINE)


@dataclass(eq=False)
class Ring:
    buffers: int
    loads: int = 0  # those before a loop, then the one in it


@functools.cache
def overwrites_an_operand(ttgir: str) -> bool:
    """Whether a load can land in a buffer that an unfinished product reads."""
    rings: dict[str, Ring] = {}
    running: list[list[Ring]] = []
    for result, operation, rest in OPERATION.findall(ttgir):
        used = [rings[it] for it in re.findall(r"%[\w.]+", rest) if it in rings]
        rings.pop(result, None)  # separate loops reuse names
        if operation == "local_alloc":
            if shape := re.search(r"\(\) -> !ttg\.memdesc<(\d+)x", rest):
                rings[result] = Ring(int(shape[1]))
        elif operation.startswith("memdesc_") and used:
            rings[result] = used[0]
        elif operation == "warp_group_dot" and "isAsync = true" in rest:
            running.append(used)
        elif operation == "warp_group_dot_wait":
            (pendings,) = re.findall(r"pendings = (\d+)", rest)
            del running[: max(0, len(running) - int(pendings))]
        elif operation.endswith("copy_global_to_local") and used:
            ring = used[0]
            ring.loads += 1
            if ring.loads > ring.buffers and any(ring in it for it in running):
                return True
    return False
