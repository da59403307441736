"""Every call is seen as `[outer, middle, batch, terms, rows, cols]`, summed on terms."""

from kernfit.spec import Backward, Derived, Dtype, Family, Input, Knob, Output, Size

SHAPE = "outer middle batch terms rows cols"
LAYOUTS = {
    "per_row": "outer middle batch terms rows",  # [..., terms, rows, 1]
    "per_term": "outer middle batch terms",  # [..., terms, 1, 1]
}
BLOCK = Knob(
    "BLOCK", "min(1024, next_power_of_2(rows * cols))", (256, 512, 1024, 2048, 4096)
)
# Planes of an odd size are loaded an element at a time, which takes more threads.
NARROW = "generic and BLOCK == 1024 and terms <= 8 and rows * cols % 2 == 1"

FAMILY = Family(
    doc="(x0 * x1).sum(dim), in fp32",
    independent="outer middle batch rows cols".split(),
    tolerance={"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3},
    declarations=[
        Dtype("dtype", "of x0"),
        Dtype("x1_dtype", "of x1", default="dtype"),
        Derived("y_dtype", "dtype if dtype == x1_dtype else float32"),
        Size(
            "outer",
            "a third dimension before `dim`",
            default=1,
            samples=(1, 2),
            typical=1,
            varies=True,
        ),
        Size(
            "middle",
            "a second dimension before `dim`",
            default=1,
            samples=(2, 1),
            typical=1,
            varies=True,
        ),
        Size(
            "batch",
            "the dimension before `dim`",
            samples=(2, 3),
            typical=256,
            varies=True,
        ),
        Size("terms", "the summed dimension", samples=(3, 1, 150), typical=8),
        Size(
            "rows", "the last but one after `dim`, else 1", samples=(5, 1), typical=16
        ),
        Size("cols", "the last dimension after `dim`, else 1", samples=(211, 3)),
        Input("x0", SHAPE, layouts=LAYOUTS),
        Input("x1", SHAPE, "x1_dtype", layouts=LAYOUTS),
        Output("y", "outer middle batch rows cols", "y_dtype"),
        BLOCK,
        Knob("WARPS", f"8 if {NARROW} else 4", (1, 2, 4, 8)),
        # Given no limit, the assembler saves registers by putting off most terms' loads.
        Knob("REGISTERS", "128 if generic else None", (None, 64, 128)),
    ],
)

BACKWARD = Backward([BLOCK, Knob("WARPS", "4", (1, 2, 4, 8))])
