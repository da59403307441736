"""All terms together are two products, through a hidden width of 2 * terms * rank."""

from kernfit.spec import (
    Backward,
    Declaration,
    Derived,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Input,
    Knob,
    Output,
    Size,
    Switch,
    cdiv,
)

CALL: list[Declaration] = [
    Dtype("dtype", "of x, its factors and the result"),
    Dtype("bias_dtype", "of the bias", default="dtype"),
    Size(
        "rows",
        "all leading dimensions of x",
        samples=(150, 3, 520),
        typical=8192,
        varies=True,
    ),
    Size("inputs", "in_features", samples=(100, 1100), typical=4096),
    Size("outputs", "out_features", samples=(150, 1000), typical=4096),
    Size("terms", "L, the number of terms", samples=(2, 3), typical=2),
    Size("rank", "of each term", samples=(12, 50), typical=32),
    Flag("has_bias", "a bias is given", (True, False)),
    Flag("precision", "of fp32 products", ("split", "ieee", "tf32")),
    DerivedSize("width", "2 * terms * rank"),
    Derived("hidden_dtype", "bfloat16 if dtype == bfloat16 else float32"),
    Input("x", "rows inputs"),
    Input("S1s", "terms inputs rank"),
    Input("S2s", "terms rank outputs"),
    Input("U1s", "terms rank outputs"),
    Input("U2s", "terms inputs rank"),
    Input("bias", "outputs", "bias_dtype", "has_bias"),
]


def one_pass(
    narrow: bool, few: bool, inputs: int, outputs: int, rows: int, wave: int
) -> bool:
    """One pass needs rows that nearly fill whole waves. A small layer makes do with an
    eighth of one, and with few rows spares two launches."""
    full = not few and rows >= 0.8 * wave * cdiv(rows, wave)
    return narrow and (full or inputs + outputs <= 2048 and (few or 8 * rows > wave))


def too_few_tiles(
    work: str, FUSED: bool, many: bool, rows: int, width: int, processors: int
) -> bool:
    """Whether small tiles fill the GPU better. They spare a split sum, or some of it."""
    tiles = cdiv(rows, 64) * (1 if FUSED else cdiv(width, 64))
    suits = FUSED or width > 64 or not many
    return work != "float32" and suits and tiles <= processors


def stages(
    work: str,
    few: bool,
    FUSED: bool,
    broad: bool,
    waves: int,
    BLOCK_M: int,
    BLOCK_I: int,
) -> int:
    """With three, an SM holds two programs, which evens out a part-filled wave."""
    uneven = not (few or FUSED or broad) and waves > 1
    return 3 if work == "float32" or uneven or BLOCK_M * BLOCK_I >= 128 * 128 else 4


def streamed(
    narrow: bool, few: bool, terms: int, rank: int, rows: int, wave: int
) -> bool:
    """Rows stay in place where whole copies of them nearly fill the GPU."""
    suits = narrow and not few and terms * rank > 64 and rank % 8 == 0
    return suits and rows >= 1024 and rows * (wave // rows) >= 0.85 * wave


def joined(terms: int, rank: int, rows: int, STREAMED: bool, generic: bool) -> bool:
    """Copying the factors pays where their rows are unaligned, or their strides open."""
    pays = rows >= 512 if rank % 8 else generic and rows >= 4096
    return terms * rank > 64 and not STREAMED and pays


TILES = (16, 32, 64, 128, 256)
KNOBS = [
    Knob("work", "dtype"),
    Knob(
        "PRECISION",
        "None if work != float32 else precision",
    ),
    Knob("few", "ceiling(rows) <= 64"),
    Knob("many", "not few and rows > 16 * processors"),
    Knob("narrow", "work != float32 and terms * rank <= 128"),
    Knob("wave", "128 * processors"),  # the rows that give each SM a program
    # The waves of the first pass. One of 256 hidden values takes 7 / 4 as long as one of 128.
    Knob("waves", "cdiv(cdiv(rows, 128) * cdiv(width, 128), processors)"),
    Knob("broad_waves", "cdiv(cdiv(rows, 128) * cdiv(width, 256), processors)"),
    Knob("broad", "work != float32 and not few and 7 * broad_waves < 4 * waves"),
    Knob("FUSED", one_pass, (True, False)),
    Knob("scant", too_few_tiles),
    Knob("small", "few or scant"),
    Knob("BLOCK_M", "16 if ceiling(rows) <= 16 else 64 if small else 128", TILES),
    Knob("BLOCK_W", "64 if small else 256 if broad else 128", TILES),
    Knob(
        "BLOCK_I",
        "32 if work == float32 else 128 if few or small and width <= 256 or FUSED and cuda_capability == 90 else 64",
        TILES,
    ),
    Knob("BLOCK_O", "64 if few else 128", TILES),
    Knob("WARPS", "4 if small else 8", (2, 4, 8)),
    Knob("STAGES", stages, (2, 3, 4, 5, 6)),
    Knob("UP_DEPTH", "32 if work == float32 else 128 if few else 64", TILES),
    Knob("UP_WARPS", "4 if small else 8", (2, 4, 8)),
    Knob("UP_STAGES", "3", (1, 2, 3, 4)),
    Knob("WAVES", "1", (1, 2, 4)),
    Knob("STREAMED", streamed, (False, True)),
    Knob("JOINED", joined, (False, True)),
    Knob("RESIDENT", "terms * rank <= 64 and not few", (False, True)),
    Knob("UP_WAVES", "2", (1, 2, 3, 4)),
    Knob(
        "TENSOR_MAPS",
        "not FUSED and cuda_capability == 90 and width > 128 and many and rows * width >= 128 * wave",
        (False, True),
    ),
]

FAMILY = Family(
    doc="the mean of x @ S1s[l] @ U1s[l] and x @ U2s[l] @ S2s[l], plus a bias",
    independent=["rows", "outputs"],
    tolerance={"float32": 2e-5, "float16": 1e-3, "bfloat16": 1e-2},
    relaxed={"precision == 'tf32'": 4e-3},
    declarations=[
        *CALL,
        Switch("saving"),
        Output("y", "rows outputs"),
        Output("hidden", "rows width", "hidden_dtype", "saving", public=False),
        *KNOBS,
    ],
)

BACKWARD = Backward(
    [
        *KNOBS,
        Knob(
            "FEATURES",
            "128 if work == bfloat16 and many and width > 128 else 64",
            (32, 64, 128),
        ),
        Knob(
            "ROWS",
            "128 if work == bfloat16 and many and width <= 256 else 64",
            (32, 64, 128),
        ),
        Knob("ROW_WARPS", "8 if FEATURES == 128 else 4", (4, 8)),
        Knob("ROW_STAGES", "4 if work == bfloat16 else 2", (2, 3, 4, 5)),
        Knob(
            "ROW_WAVES",
            "2 if ROWS == 64 and many else 1",
            (1, 2, 3, 4),
        ),
    ],
    saved={"hidden": None},
)
