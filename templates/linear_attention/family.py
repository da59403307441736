"""Linear attention as one sweep over chunks, with the state held in registers."""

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
    Offsets,
    Output,
    Rule,
    Scalar,
    Size,
    Slots,
    State,
    Switch,
    itemsize,
)
from kernfit.templates._declarations.gpus import TENSOR_MEMORY


def warps(
    slim: bool, row_bytes: int, work: str, TRANSPOSED: bool, generic: bool
) -> int:
    broad = row_bytes > 128 * itemsize(work) and (generic or not TRANSPOSED)
    return 2 if slim else 8 if broad else 4


def stages(row_bytes: int, work: str, normalize: bool, TRANSPOSED: bool) -> int:
    light = row_bytes < 512 and (work != "float16" or normalize)
    return 1 if row_bytes > 1024 else 3 if TRANSPOSED or light else 2


def tiling(whole: str, work: str) -> list[Knob]:
    """Knobs for sweeps that hold `whole` rows of the state, on operands of `work`."""
    return [
        Knob("work", work),
        Knob(
            "PRECISION",
            "None if work != float32 else precision",
        ),
        Knob("row_bytes", f"max(16, next_power_of_2({whole})) * itemsize(work)"),
        Knob("decoding", "T <= 16 if generic else known(T <= 16)"),
        Knob("room", "max(8192, min(32768, next_power_of_2(shared_memory) // 8))"),
        # Left to the tuner, but for the generic variant's wide heads: see docs/design.md.
        Knob(
            "TRANSPOSED",
            "generic and cuda_capability == 90 and work == bfloat16 and row_bytes == 512"
            " and min(K, V) > 128 and not (decoding or normalize) and chunk_size is None",
            (False, True),
        ),
        TENSOR_MEMORY,
        # Tiles of 64 tokens overflow it in fp32. Only a generic variant has to fit.
        Knob("tallest", "32 if generic and work == float32 and tensor_memory else 64"),
        Knob(
            "BLOCK_T",
            "16 if decoding else 32 if generic and TRANSPOSED"
            " else max(16, min(tallest, room // row_bytes))",
            (16, 32, 64, 128),
        ),
        Knob(
            "BLOCK_V",
            "128 if generic and TRANSPOSED else max(16, min(64, 32768 // row_bytes))",
            (16, 32, 64, 128),
        ),
        # On two warps, narrow heads stay off Hopper's wgmma: see docs/design.md.
        Knob(
            "slim",
            "max(K, V) <= 32 or min(K, V) <= 8 * itemsize(work) and max(K, V) <= 128",
        ),
        Knob("WARPS", warps, (2, 4, 8)),
        Knob("STAGES", stages, (1, 2, 3, 4, 5)),
        Knob(
            "WAVES",
            "4 if WARPS == 2 else 2 if row_bytes <= 128 else 1",
            (0, 1, 2, 3, 4),
        ),
        Knob("SHORT_STEPS", "8", (0, 8, 16, 32)),
    ]


def tokens(name: str, width: str) -> Input:
    return Input(name, f"B T H {width}", layouts={"head_first": f"B H T {width}"})


CALL: list[Declaration] = [
    Dtype("dtype", "of q, k, v and the output"),
    Size("B", "batch", samples=(2, 1), typical=8, varies=True),
    Size("T", "tokens", samples=(150, 530, 14), typical=4096, varies=True),
    Size("H", "heads", samples=(2, 1), typical=16),
    Size("K", "size of a query and a key", samples=(24, 5), typical=128, maximum=512),
    Size("V", "size of a value", samples=(20, 150), typical=128, maximum=512),
    Size("edges", "length of cu_seqlens", samples=(5, 2), typical=9, varies=True),
    Size("pool_size", "states to choose from", samples=(5,), typical=128, varies=True),
    Flag("mask", "what a token sees", ("causal", "block")),
    Flag("chunk_size", "of the block mask and chunk states", (None, 16, 32, 64, 128)),
    Flag("normalize", "divide by the sum of the scores"),
    Flag("packed", "cu_seqlens is given"),
    Flag("initial_state", "initial_state is given"),
    Flag("final_state", "output_final_state"),
    Flag("chunk_states", "output_chunk_states"),
    Flag("precision", "of fp32 products", ("split", "ieee", "tf32")),
    Dtype("offsets", "of cu_seqlens", ("int32", "int64")),
    Flag("in_place", "state is given"),
    Flag("pooled", "slots is given"),
    Dtype("pool_dtype", "of state", default="float32"),
    Dtype("pool_z_dtype", "of state's z", default="pool_dtype"),
    Dtype("slots_dtype", "of slots", ("int32", "int64")),
    Scalar("scale", 0.25),
    Rule(
        "not (in_place and initial_state)",
        "state and initial_state are both given; expected one, as state is read too",
    ),
    Rule("in_place or not pooled", "slots is given; expected state too, as their pool"),
    Rule(
        "mask != 'block' or chunk_size is not None",
        "chunk_size is None; mask='block' needs 16, 32, 64 or 128",
    ),
    Rule(
        "not chunk_states or chunk_size is not None",
        "chunk_size is None; output_chunk_states needs 16, 32, 64 or 128",
    ),
    Rule(
        "not (packed and chunk_states)",
        "cu_seqlens is given; output_chunk_states needs unpacked input",
    ),
    Rule("not packed or B == 1", "q has batch size {B}; expected 1 with cu_seqlens"),
    Rule(
        "not packed or edges > 0", "cu_seqlens is empty; expected at least one offset"
    ),
    DerivedSize("sequences", "edges - 1 if packed else B"),
    DerivedSize("chunks", "cdiv(T, chunk_size or 64)"),
    DerivedSize("pool_rows", "pool_size if pooled else sequences"),
    Derived("has_pool_z", "in_place and normalize"),
    Derived("has_z0", "initial_state and normalize"),
    Derived("has_z", "final_state and normalize"),
    tokens("q", "K"),
    tokens("k", "K"),
    tokens("v", "V"),
    Input(
        "initial", "sequences H K V", "float32", "initial_state", label="initial_state"
    ),
    Input("initial_z", "sequences H K", "float32", "has_z0", label="initial_state's z"),
    Offsets("cu_seqlens", "edges", "offsets", "packed", aligned=False, into="T"),
    State(
        "pool",
        "pool_rows H K V",
        "pool_dtype",
        "in_place",
        layouts={"v_first": "pool_rows H V K"},
        label="state",
    ),
    State("pool_z", "pool_rows H K", "pool_z_dtype", "has_pool_z", label="state's z"),
    Slots(
        "homes",
        "sequences",
        "slots_dtype",
        "pooled",
        aligned=False,
        label="slots",
        into="pool_rows",
    ),
]

FAMILY = Family(
    doc="o[t] = scale * q[t] @ (S0 + sum of k[s].T @ v[s])",
    independent=["B sequences pool_rows", "H"],
    tolerance={"float32": 1e-4, "float16": 1e-3, "bfloat16": 1e-2},
    relaxed={"precision == 'tf32'": 4e-3},
    declarations=[
        *CALL,
        Switch("saving"),
        Derived("has_divisor", "normalize and saving"),
        Output("o", "B T H V"),
        Output("s", "sequences H K V", "float32", "final_state"),
        Output("z", "sequences H K", "float32", "has_z"),
        Output("states", "B H chunks K V", "float32", "chunk_states"),
        Output("divisor", "B H T", "float32", "has_divisor", public=False),
        *tiling("K", "dtype"),
        Knob("SKIP_FIRST", "False", (False, True)),
    ],
)

# The numerator's gradient is do over a large divisor, and would underflow in fp16.
BACKWARD = Backward(
    tiling("max(K, V)", "float32 if normalize and dtype == float16 else dtype"),
    saved={"o": "normalize", "divisor": "normalize"},
    strided=["o"],
)
