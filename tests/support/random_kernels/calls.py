"""The family of a random template, calls of it, and entries that those calls meet."""

from dataclasses import dataclass
from math import prod

import torch

FAMILY = """\
from kernfit.spec import *

LAYOUTS = {{"transposed": "cols rows", "per_row": "rows", "per_col": "cols"}}
FAMILY = Family(
    doc="A probe of the specializer",
    tolerance={{"float32": 0.0, "float16": 0.0, "bfloat16": 0.0}},
    declarations=[
        Dtype("dtype", "of the floats"),
        Size("rows", "a size"),
        Size("cols", "a size"),
        Size("depth", "a size"),
        Size("pair", "a size with choices", choices=(2, 4)),
        Flag("flag", "a truth"),
        Flag("level", "a number", (0, 1, 2)),
        Flag("mode", "a word", ("plain", "float16", "float32")),
        Scalar("scale", 1.0),
        Derived("wider", "float32 if dtype == float16 else dtype"),
        DerivedSize("area", "rows * cols"),
        Input("x", "rows cols", layouts=LAYOUTS),
        Input("w", "rows cols", layouts=LAYOUTS),
        Input("t", "cols rows"),
        Input("u", "depth pair", "int32"),
        State("z", "rows cols", "int32"),
        Output("y", "rows cols"),
        Knob("BLOCK", "{block}", (1, 2, 4, 8)),
    ],
)
"""
BLOCKS = ("4", "8", "8", "min(8, next_power_of_2(cols))", "4 if flag else 8")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FLOATS = [0.0, -0.0, 1.0, -1.5, 0.1, 2.75, -7.3, 300.0, 1e-3, float("inf"), 0.6, -3.0]
MARGIN = 1024  # around each tensor, so that a stray access is a difference, not a crash


@dataclass(frozen=True)
class Call:
    rows: int = 2
    cols: int = 8
    depth: int = 3
    pair: int = 2
    dtype: str = "fp32"
    flag: bool = True
    level: int = 1
    mode: str = "float16"
    scale: float = 1.0
    x: str = "contiguous"
    w: str = "contiguous"

    def arguments(self, device="cpu"):
        """New tensors, with the same contents each time."""
        rows, cols, dtype = self.rows, self.cols, DTYPES[self.dtype]
        strides = {
            "contiguous": (cols, 1),
            "transposed": (1, rows),
            "per_row": (1, 0),
            "per_col": (0, 1),
            "strided": (200, 1),
            "dynamic": (2 * cols + 1, 2),
        }
        generator = torch.Generator().manual_seed(prod([rows, cols, self.depth]))

        def tensor(shape, strides, dtype):
            data = torch.randint(len(FLOATS), [3 * MARGIN], generator=generator)
            data = torch.tensor(FLOATS)[data] if dtype.is_floating_point else data - 4
            return data.to(device, dtype).as_strided(shape, strides, MARGIN)

        return dict(
            x=tensor((rows, cols), strides[self.x], dtype),
            w=tensor((rows, cols), strides[self.w], dtype),
            t=tensor((cols, rows), (rows, 1), dtype),
            u=tensor((self.depth, self.pair), (self.pair, 1), torch.int32),
            z=tensor((rows, cols), (cols, 1), torch.int32),
            **{it: getattr(self, it) for it in ("scale", "flag", "level", "mode")},
        )


def call(random):
    layouts = "contiguous contiguous transposed per_row per_col strided dynamic".split()
    return Call(
        rows=random.choice([1, 1, 2, 3, 4]),
        cols=random.choice([1, 3, 4, 7, 8, 8, 9, 16, 24]),
        depth=random.choice([1, 2, 5, 8, 15, 16, 17]),
        pair=random.choice([2, 4]),
        dtype=random.choice(list(DTYPES)),
        flag=random.choice([False, True]),
        level=random.choice([0, 1, 2]),
        mode=random.choice(["plain", "float16", "float32"]),
        scale=random.choice([1.0, 0.1, -2.5, -0.0]),
        x=random.choice(layouts),
        w=random.choice(layouts),
    )


def entry(random, call, fixing):
    """Assumptions that hold for the call. `fixing` is the chance of a fixed axis."""
    found = {}
    for name in ("rows", "cols", "depth"):
        size = getattr(call, name)
        factor = random.choice([it for it in (1, 2, 3, 4, 8, 16) if not size % it][-2:])
        bound = size + random.choice([0, 0, 1, -size % 8])
        loose = [f"at most {bound}", "dynamic"] + [f"multiple of {factor}"] * 2 * (
            factor > 1
        )
        found[name] = size if random.random() < fixing else random.choice(loose)
    for name in ("pair", "dtype", "flag", "level", "mode"):
        found[name] = getattr(call, name) if random.random() < 0.8 else "dynamic"
    found["layout"] = {
        it: getattr(call, it) if random.random() < 0.85 else "dynamic" for it in "xw"
    }
    return found | {"index_bits": random.choice([32, 32, 64, [32, 64]])}
