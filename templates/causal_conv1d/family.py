"""A short causal convolution of each channel by itself."""

from kernfit.spec import (
    Backward,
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
    Size,
    Slots,
    State,
    cdiv,
    ceiling,
)


def tokens(T: int, packed: bool, sequences: int, x_stride_T: int, generic: bool) -> int:
    """Only a sequence's first tile reads its state, so any other starts past the window."""
    if not packed and ceiling(T) <= 1:
        return 1
    if x_stride_T == 1:
        return 128
    if generic and T >= 512 * (sequences if packed else 1):
        return 64
    return 8 if T <= 8 * (sequences if packed else 1) else 16


def length(B: int, T: int, D: int, CHANNELS: int, processors: int) -> int:
    """Long runs read fewer tokens twice, and short ones fill the GPU."""
    tokens = B * T * cdiv(D, CHANNELS) // processors
    return 128 if tokens >= 4096 else 64 if tokens >= 256 else 8


def runs(LENGTH: int, T: int, packed: bool, sequences: int) -> int:
    """A program's runs share one partial sum, but those past a sequence's end are wasted."""
    if LENGTH < 128:
        return 128 // LENGTH
    return 4 if T >= 2048 * (sequences if packed else 1) else 1


GRADIENT_KNOBS = [
    Knob("CHANNELS", "128", (64, 128, 256, 512)),
    Knob("LENGTH", length, (8, 32, 64, 128)),
    Knob("RUNS", runs, (1, 2, 4, 8, 16)),
    Knob("RUN_WARPS", "min(8, RUNS)", (1, 2, 4, 8)),
    Knob("UNROLL", "4 if LENGTH > 8 else 1", (1, 2, 4)),
    Knob("AHEAD", "4", (1, 2, 3, 4, 6)),
]
WIDTH = Size("W", "width of the window", default=4, choices=(4, 2, 3, 5, 6, 7, 8))

FAMILY = Family(
    doc="y[t] = activation(bias + sum(weight[w] * x[t - W + 1 + w])) + residual[t]",
    independent=["B sequences pool_rows", "D"],
    tolerance={"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3},
    kin="delta_layer",
    declarations=[
        Dtype("dtype", "of x, the residual and the result"),
        Dtype("weight_dtype", "of the weight", default="dtype"),
        Dtype("bias_dtype", "of the bias", default="weight_dtype"),
        Dtype("state_dtype", "of the state that is given", default="dtype"),
        Dtype("offsets", "of cu_seqlens", ("int32", "int64")),
        Dtype("slots_dtype", "of slots", ("int32", "int64")),
        Size("B", "batch", samples=(2, 1), typical=4, varies=True),
        Size("T", "tokens", samples=(70, 3, 1), typical=4096, varies=True),
        Size("D", "channels", samples=(20, 140), typical=8192),
        WIDTH,
        Size("history", "inputs that a state holds", samples=(7, 9), typical=4),
        Size("edges", "length of cu_seqlens", samples=(5, 2), typical=9, varies=True),
        Size(
            "pool_size", "states to choose from", samples=(5,), typical=128, varies=True
        ),
        Flag("activation", "after the bias", (None, "silu")),
        Flag("has_bias", "a bias is given"),
        Flag("has_residual", "a residual is given"),
        Flag("packed", "cu_seqlens is given"),
        Flag("labelled", "seq_idx is given"),
        Flag("initial_state", "initial_state is given"),
        Flag("final_state", "output_final_state"),
        Flag("in_place", "state is given"),
        Flag("pooled", "slots is given"),
        Rule(
            "not (in_place and initial_state)",
            "state and initial_state are both given; expected one, as state is read too",
        ),
        Rule(
            "in_place or not pooled",
            "slots is given; expected state too, as their pool",
        ),
        Rule(
            "not (in_place or initial_state) or history >= W - 1",
            "the state holds {history} inputs; expected no fewer than the width {W}, less 1",
        ),
        Rule(
            "not packed or B == 1", "the batch size is {B}; expected 1 with cu_seqlens"
        ),
        Rule(
            "not packed or edges > 0",
            "cu_seqlens is empty; expected at least one offset",
        ),
        DerivedSize("sequences", "edges - 1 if packed else B"),
        DerivedSize("pool_rows", "pool_size if pooled else sequences"),
        Derived("LISTED", "False"),  # see sequences.py.jinja
        Derived("has_past", "in_place or initial_state"),
        DerivedSize("kept", "history if has_past else W"),
        Derived("final_dtype", "state_dtype if has_past else dtype"),
        Input("x", "B T D", layouts={"time_last": "B D T"}),
        Input("weight", "D W", "weight_dtype"),
        Input("bias", "D", "bias_dtype", "has_bias"),
        Input("residual", "B T D", "dtype", "has_residual"),
        Input(
            "initial",
            "sequences D history",
            "state_dtype",
            "initial_state",
            label="initial_state",
        ),
        Offsets("cu_seqlens", "edges", "offsets", "packed", aligned=False, into="T"),
        Input("labels", "B T", "offsets", "labelled", aligned=False, label="seq_idx"),
        State("pool", "pool_rows D history", "state_dtype", "in_place", label="state"),
        Slots(
            "homes",
            "sequences",
            "slots_dtype",
            "pooled",
            aligned=False,
            label="slots",
            into="pool_rows",
        ),
        Output("y", "B T D"),
        Output("final", "sequences D kept", "final_dtype", "final_state"),
        Knob("TOKENS", tokens, (8, 16, 32, 64, 128)),
        # Where time is innermost, neighbouring threads take neighbouring tokens.
        Knob("LENGTH", "1 if TOKENS == 1 or x_stride_T == 1 else 8", (1, 4, 8)),
        Knob(
            "BLOCK",
            "512 if TOKENS <= 8 else 64 if generic and TOKENS == 64 else 256 if TOKENS < 128 else 16",
            (64, 128, 256, 512, 1024),
        ),
        Knob("WARPS", "4", (2, 4, 8)),
    ],
)
BACKWARD = Backward(GRADIENT_KNOBS, slack=2)
