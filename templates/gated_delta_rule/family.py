"""The gated delta rule: a pass over chunks side by side, then a sweep of the state."""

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
    Scalar,
    Size,
    Slots,
    State,
    cdiv,
    next_power_of_2,
)

TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
# A state is no more exact than the products that made it.
RELAXED = {
    "dtype == float16": 2e-3,
    "dtype == bfloat16": 1e-2,
    "precision == 'tf32'": 4e-3,
}


def work(dtype: str, precision: str | None, K: int) -> str:
    """States outgrow fp16. Short keys are too much alike for the digits of bf16."""
    plain = dtype == "bfloat16" and precision is None and K > 16
    return "bfloat16" if plain else "float32"


def products(
    dtype: str, precision: str | None, K: int, beta_activation: str | None
) -> str | None:
    """fp16's digits do unless β nears 2, where errors never fade."""
    if precision is not None or dtype == "float32" or K <= 16:
        return precision or "split"
    if dtype == "float16":
        return "scaled" if beta_activation == "sigmoid" else "split"
    return None


def chunk(fine: str, KEYS: int) -> int:
    """A chunk's q and k must leave room for the rest."""
    if fine == "float32":
        return 32 if KEYS <= 128 else 16
    return 64 if KEYS <= 128 else 32


def key_slice(CHUNK: int, KEYS: int, PRECISION: str | None) -> int:
    """Only Hopper's products on whole chunks of 64 keep their operands out of registers."""
    return KEYS if CHUNK == 64 else 32 if PRECISION == "ieee" else 64


def columns(
    CHUNK: int, K: int, V: int, sweeps: int, processors: int, generic: bool
) -> int:
    """The narrowest tile whose programs all run at once, if there is one."""
    if CHUNK < 64:
        return 64
    if (
        not generic
        and K == 128
        and processors < 2 * sweeps * cdiv(V, 32)
        and sweeps * cdiv(V, 32) <= processors
    ):
        return 32  # see "Narrow tiles on Hopper" in docs/design.md
    return 128 if V > 64 and sweeps * cdiv(V, 64) > processors else 64


def parts(T: int, CHUNK: int, V: int, COLS: int, sweeps: int, processors: int) -> int:
    """Splitting a sequence more than doubles the work, so it takes many parts to pay."""
    room = processors // max(1, sweeps * cdiv(V, COLS))
    wanted = min(room, T // 256, 16)
    return wanted if wanted >= 4 else 1


def strip(V: int, K: int, sweeps: int, processors: int) -> int:
    """The columns of a decoding program. A small batch is bound by latency."""
    wanted = 16 if sweeps * V < 128 * processors else 32 if K > 128 else 64
    return min(wanted, next_power_of_2(V))


def tiling(directions: int) -> list[Knob]:
    """Knobs for the chunked form, with this many sweeps over each head."""
    return [
        Knob("work", work),
        Knob("PRECISION", products),
        Knob("fine", "float16 if PRECISION in (None, 'scaled') else float32"),
        Knob("operand", "dtype if fine == float16 else float32"),
        # Narrower tiles go wrong on Hopper: see docs/design.md.
        Knob("KEYS", "max(64, next_power_of_2(K))"),
        Knob("CHUNK", chunk),
        Knob("SLICE", key_slice),
        Knob("sweeps", f"{directions} * sequences * HV"),
        Knob("PREPARE_WARPS", "4 if CHUNK == 64 else 2"),
        Knob("PREPARE_REGISTERS", "168 if CHUNK == 64 else None", (None, 128, 168)),
        Knob("COLS", columns, (32, 64, 128)),
        Knob("TRANSPOSED", "CHUNK == 64 and COLS >= 64", (True, False)),
        Knob("WARPS", "8 if COLS * KEYS * itemsize(fine) > 16384 else 4", (4, 8)),
        Knob("TENSOR_MAPS", "T >= 1024 * (sequences if packed else 1)", (True, False)),
        Knob("STAGES", "3 if work == bfloat16 else 2", (1, 2, 3, 4)),
    ]


SWEEP_KNOBS = [*tiling(1), Knob("wanted_parts", parts, (1, 2, 4, 8, 16))]
GRADIENT_KNOBS = [
    *tiling(2),
    Knob("PAIR_DEPTH", "64 if CHUNK == 64 else 32", (64, 128)),
    Knob("PAIR_STAGES", "3", (1, 2, 3)),
    Knob("DEPTH", "64 if CHUNK == 64 else 16 if PRECISION == 'ieee' else 32"),
    Knob("GRADIENT_WARPS", "4 if CHUNK == 64 else 2"),
    Knob("GRADIENT_STAGES", "2", (1, 2, 3)),
]
HEADS: list[Declaration] = [
    Size("B", "batch", samples=(2, 1), typical=4, varies=True),
    Size("T", "tokens", samples=(70, 3), reaches=(1030,), typical=4096, varies=True),
    Size("H", "heads of q and k", samples=(1, 2), typical=16),
    Size("HV", "heads of v", samples=(2, 1), typical=32),
    Size("K", "size of a query and a key", samples=(40, 5), typical=128, maximum=256),
    Size("V", "size of a value", samples=(20, 70), typical=128, maximum=512),
    Size("edges", "length of cu_seqlens", samples=(5, 2), typical=9, varies=True),
    Size("pool_size", "states to choose from", samples=(5,), typical=128, varies=True),
    Flag("packed", "cu_seqlens is given"),
    Flag("in_place", "state is given"),
    Flag("pooled", "slots is given"),
    Flag("precision", "of fp32 products", (None, "split", "ieee", "tf32")),
    Dtype("A_dtype", "of A_log", default="float32"),
    Dtype("bias_dtype", "of dt_bias", default="A_dtype"),
    Dtype("state_dtype", "of the state that is given", default="float32"),
    Dtype("offsets", "of cu_seqlens", ("int32", "int64")),
    Dtype("slots_dtype", "of slots", ("int32", "int64")),
    Scalar("scale", 0.25),
    Rule(
        "HV % H == 0 if H else HV == 0",
        "there are {HV} value heads; expected a multiple of the {H} key heads",
    ),
    Rule("not packed or B == 1", "the batch size is {B}; expected 1 with cu_seqlens"),
    Rule(
        "not packed or edges > 0", "cu_seqlens is empty; expected at least one offset"
    ),
    DerivedSize("group", "HV // max(1, H)"),
    DerivedSize("sequences", "edges - 1 if packed else B"),
    DerivedSize("pool_rows", "pool_size if pooled else sequences"),
]
SEQUENCES: list[Declaration] = [
    Offsets("cu_seqlens", "edges", "offsets", "packed", aligned=False, into="T"),
    State(
        "pool",
        "pool_rows HV K V",
        "state_dtype",
        "in_place",
        layouts={"v_first": "pool_rows HV V K"},
        label="state",
    ),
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
    doc="S *= exp(g);  S += outer(k, beta * (v - k @ S));  o = scale * q @ S",
    tolerance=TOLERANCE,
    relaxed=RELAXED,
    declarations=[
        Dtype("dtype", "of q, k, v and the output"),
        Dtype("g_dtype", "of g", default="float32"),
        Dtype("beta_dtype", "of beta", default="dtype"),
        *HEADS,
        Flag("has_g", "g is given", (True, False)),
        Flag("has_A_log", "A_log is given"),
        Flag("has_dt_bias", "dt_bias is given"),
        Flag("beta_activation", "of beta", (None, "sigmoid", "twice_sigmoid")),
        Flag("l2norm", "q and k are normalized"),
        Flag("initial_state", "initial_state is given"),
        Flag("final_state", "output_final_state"),
        Rule("has_g or not has_A_log", "A_log is given; expected g too"),
        Rule("has_A_log or not has_dt_bias", "dt_bias is given; expected A_log too"),
        Rule(
            "not (in_place and initial_state)",
            "state and initial_state are both given; expected one, as state is read too",
        ),
        Rule(
            "in_place or not pooled",
            "slots is given; expected state too, as their pool",
        ),
        Input("q", "B T H K"),
        Input("k", "B T H K"),
        Input("v", "B T HV V"),
        Input("g", "B T HV", "g_dtype", "has_g", aligned=False),
        Input("beta", "B T HV", "beta_dtype", aligned=False),
        Input("A_log", "HV", "A_dtype", "has_A_log", aligned=False),
        Input("dt_bias", "HV", "bias_dtype", "has_dt_bias", aligned=False),
        Input(
            "initial",
            "sequences HV K V",
            "state_dtype",
            "initial_state",
            layouts={"v_first": "sequences HV V K"},
            label="initial_state",
        ),
        *SEQUENCES,
        Output("o", "B T HV V"),
        Output("final", "sequences HV K V", "float32", "final_state"),
        *SWEEP_KNOBS,
        Knob("decoding", "T <= (2 * sequences if packed else 4)"),
        Knob("STRIP", strip, (8, 16, 32, 64, 128)),
        Knob(
            "STEP_WARPS",
            "max(1, min(8, STRIP * next_power_of_2(K) // 2048))",
            (1, 2, 4, 8),
        ),
    ],
)
BACKWARD = Backward(GRADIENT_KNOBS, strided=["o"], slack=2)
