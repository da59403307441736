"""The knobs of `selective_scan`. Its tiles.py.jinja has the tiles."""

from kernfit.spec import Knob


def lanes(SLICE: int, WANTED_OWN: int) -> int:
    return min(16, max(1, SLICE // WANTED_OWN))


def tokens(T: int, packed: bool, sequences: int, HELD: int, numbers: int) -> int:
    return 1 if T <= (sequences if packed else 1) else min(16, max(1, HELD // numbers))


def wanted_segments(
    is_narrow: bool,
    is_long: bool,
    warps: int,
    RESIDENT: int,
    FILL: int,
    processors: int,
) -> int:
    """Short ones fill the GPU once. Long ones fill FILL quarters of it, so that the last to end leave little idle."""
    places = RESIDENT * processors * (FILL if is_long else 4) // 4
    return min(64, max(1, places // warps)) if is_narrow else 1


def _tiling(
    most: int,
    narrow: int,
    fill: int,
    own: str,
    warps: str,
    block: str,
    held: str,
    resident: str,
    ahead: str,
) -> list[Knob]:
    return [
        Knob("SLICE", f"min({most}, next_power_of_2(N))"),  # by a program
        Knob("slices", "max(1, cdiv(N, SLICE))"),
        Knob("SLICED", "slices > 1"),
        # Segments find every decay twice, so they pay only where a GPU would be far from full.
        Knob(
            "is_narrow",
            f"sequences * channels * slices < {narrow} * processors",
            (True, False),
        ),
        Knob("is_long", "B * T * channels >= 2 ** 17 * processors"),
        Knob("WANTED_OWN", own, (2, 4, 8, 16)),
        Knob("LANES", lanes),
        Knob("OWN", "SLICE // LANES"),
        Knob("WARPS", warps, (1, 2, 4)),
        Knob("BLOCK", f"max({block}, 32 * WARPS // LANES)", (8, 16, 32, 64)),
        Knob("numbers", "BLOCK * SLICE // (32 * WARPS)"),  # of a thread
        Knob("HELD", held, (32, 64, 128)),  # its decays at once
        Knob("TOKENS", tokens),
        Knob("AHEAD", ahead, (2, 3, 4)),
        Knob("RESIDENT", resident, (8, 10, 12, 16)),  # warps on an SM
        Knob("REGISTERS", "min(255, 256 // RESIDENT * 8)"),
        Knob("FILL", str(fill), (5, 8, 16, 32)),
        Knob(
            "warps", "max(1, slices * sequences * groups * cdiv(width, BLOCK) * WARPS)"
        ),
        Knob("wanted_segments", wanted_segments),
    ]


# Barriers cost more than they share, so a program has one warp where it can.
FORWARD = _tiling(
    most=256,
    narrow=48,
    fill=16,
    own="16 if is_narrow and is_long and N <= 16 else 8",
    warps="max(1, LANES // 2)",
    block="1",
    held="8 * WANTED_OWN",
    resident="8 if HELD > 64 else 12",
    ahead="3",
)
# Each block of channels leaves partial sums as large as B and C, so it is wide, and a large state is cut instead.
# A narrower one holds more tokens, which pays where time is innermost.
GRADIENTS = [
    *_tiling(
        most=16,
        narrow=84,
        fill=5,
        own="4",
        warps="max(1, LANES // 4)",
        block="8 if generic and not (SLICED or is_narrow) else 16",
        held="32",
        resident="8",
        ahead="3 if generic else 4",
    ),
    Knob("MOST_PARTS", "4", (1, 4, 8, 16)),
]
