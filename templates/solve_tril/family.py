"""Inverses of unit lower triangular chunks: substitution on 16 rows, then products."""

from kernfit.spec import (
    Backward,
    Declaration,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Input,
    Knob,
    Offsets,
    Output,
    Rule,
    Size,
)

CALL: list[Declaration] = [
    Dtype("dtype", "of A"),
    Dtype("output_dtype", "of the result", default="float32"),
    Size("B", "batch", samples=(1, 2), typical=4, varies=True),
    Size("T", "rows", samples=(83, 5), typical=8192, varies=True),
    Size("H", "heads", samples=(2, 1), typical=32),
    Size("BT", "rows of a chunk", choices=(16, 32, 64), typical=64),
    Size("edges", "length of cu_seqlens", samples=(5, 2), typical=9, varies=True),
    Flag("packed", "cu_seqlens is given"),
    Flag("diagonal_blocks", "only the 16 x 16 diagonal blocks"),
    Flag("precision", "of the products that merge blocks", ("split", "ieee", "tf32")),
    Dtype("offsets", "of cu_seqlens", ("int32", "int64")),
    Rule("not packed or B == 1", "A has batch size {B}; expected 1 with cu_seqlens"),
    Rule(
        "not packed or edges > 0", "cu_seqlens is empty; expected at least one offset"
    ),
    DerivedSize("sequences", "edges - 1 if packed else B"),
    DerivedSize("width", "16 if diagonal_blocks else BT"),
    Input("A", "B T H BT", layouts={"head_first": "B H T BT"}),
    Offsets("cu_seqlens", "edges", "offsets", "packed", aligned=False, into="T"),
]
PRECISION = Knob("PRECISION", "precision")

FAMILY = Family(
    doc="the inverse of I + A for each chunk of rows",
    independent=["B", "H"],
    tolerance={"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3},
    relaxed={"precision == 'tf32'": 4e-3},
    declarations=[
        *CALL,
        Output("X", "B T H width", "output_dtype"),
        PRECISION,
        Knob("WARPS", "1", (1, 2, 4)),
        Knob(
            "REGISTERS",
            "None if precision == 'ieee' else 168 if width == 64 else 96",
            (None, 64, 96, 128, 168),
        ),
    ],
)

BACKWARD = Backward(
    [PRECISION, Knob("WARPS", "width // 16", (1, 2, 4, 8))], saved={"X": None}
)
