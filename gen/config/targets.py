"""The architectures that kernels can be compiled for without a GPU."""

from typing import NamedTuple


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    processors: int
    shared_memory: int  # bytes that one program may use


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 108, 163 * 1024),
    "sm_86": Target("cuda", 86, 32, 84, 99 * 1024),
    "sm_89": Target("cuda", 89, 32, 128, 99 * 1024),
    "sm_90": Target("cuda", 90, 32, 132, 227 * 1024),
    "sm_100": Target("cuda", 100, 32, 148, 227 * 1024),
    "sm_120": Target("cuda", 120, 32, 170, 99 * 1024),
    "gfx942": Target("hip", "gfx942", 64, 304, 64 * 1024),
}
