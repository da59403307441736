"""The axes, states and tolerances of the gated recurrences."""

from kernfit.spec import (
    Declaration,
    Derived,
    DerivedSize,
    Dtype,
    Flag,
    Input,
    Offsets,
    Output,
    Rule,
    Scalar,
    Size,
    Slots,
    State,
)

TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
# A state is no more exact than the products that made it.
RELAXED = {
    "dtype == float16": 2e-3,
    "dtype == bfloat16": 1e-2,
    "precision == 'tf32'": 4e-3,
}
BATCH = "B sequences pool_rows"
INDEPENDENT = [BATCH, "H HV"]


# What the passes and decays in `_shared/kernels` know of a recurrence, besides its functions.
PROPERTIES = {
    "erases": "a token's write depends on the state, so a chunk has a W",
    "weighs": "a token's write has a weight other than 1",
    "redoes": "some heads may be done again, more exactly",
    "stages": "q, k and v are scratch, which the family writes",
    "splits_fp16": "what is staged can outgrow fp16",
    "has_g": "the state decays",
    "per_channel": "each key channel has its own decay",
    "has_A_log": "the decay comes from g through A_log",
    "has_dt_bias": "and through dt_bias",
    "l2norm": "q and k are given unit length",
    "labelled": "a decay of 0 parts sequences within a row",
    "has_skip": "o gains `skip` times v",
    "initial_state": "a state may be given that is only read",
    "cached": "the pool is the high plane of a cache's checkpoints",
    "TAKES_FRESH": "some sequences may start from zero, whatever their rows hold",
    "LISTED": "the sequences are those of a list. A mixer's launch() sets these two",
    "batch_invariant": "no choice that changes a sequence's bits may depend on the batch",
}
DELTA_RULE = "erases weighs redoes"
GATED_ATTENTION = "has_g"
SSD = "has_g weighs"
MIXER = "stages splits_fp16"


def always(flags: str) -> list[Declaration]:
    """Flags that a family does not leave to its callers."""
    return [Derived(it, "True") for it in flags.split()]


def never(flags: str) -> list[Declaration]:
    return [Derived(it, "False") for it in flags.split()]


def properties(*holding: str, optional: str = "") -> list[Declaration]:
    """Those named in `holding` always hold, and the `optional` ones are flags of the
    family. It has none of the others."""
    held = " ".join(holding)
    absent = (it for it in PROPERTIES if it not in f"{held} {optional}".split())
    return [*always(held), *never(" ".join(absent))]


_PACKING: list[Declaration] = [
    Size("edges", "length of cu_seqlens", samples=(5, 2), typical=9, varies=True),
    Size("pool_size", "states to choose from", samples=(5,), typical=128, varies=True),
    Flag("packed", "cu_seqlens is given"),
    Flag("in_place", "state is given", partner="remembers"),
    Flag("pooled", "slots is given"),
]
_SLOTS: list[Declaration] = [
    Dtype("state_dtype", "of the state that is given", default="float32"),
    Dtype("offsets", "of cu_seqlens", ("int32", "int64")),
    Dtype("slots_dtype", "of slots", ("int32", "int64")),
    Rule("not packed or B == 1", "the batch size is {B}; expected 1 with cu_seqlens"),
    Rule(
        "not packed or edges > 0", "cu_seqlens is empty; expected at least one offset"
    ),
    DerivedSize("sequences", "edges - 1 if packed else B"),
    DerivedSize("pool_rows", "pool_size if pooled else sequences"),
]
BATCHING = [*_PACKING, *_SLOTS]  # for a recurrence without heads
HEADS: list[Declaration] = [
    Size("B", "batch", samples=(2, 1), typical=4, varies=True),
    Size("T", "tokens", samples=(70, 3), reaches=(1030,), typical=4096, varies=True),
    Size("H", "heads of q and k", samples=(1, 2), typical=16),
    Size("HV", "heads of v", samples=(2, 1), typical=32),
    Size("K", "size of a query and a key", samples=(40, 5), typical=128, maximum=256),
    Size("V", "size of a value", samples=(20, 70), typical=128, maximum=512),
    Rule(
        "HV % H == 0 if H else HV == 0",
        "there are {HV} value heads; expected a multiple of the {H} key heads",
    ),
    DerivedSize("group", "HV // max(1, H)"),
    *_PACKING,
    Flag("precision", "of fp32 products", (None, "split", "ieee", "tf32")),
    *_SLOTS,
]
# The delta rule holds a key head's gates in one tile, and thousands take minutes to compile.
FEW_VALUE_HEADS = Rule(
    "HV <= 256 * H",
    "there are {HV} value heads to {H} key heads; expected at most 256 to each",
)
OFFSETS = Offsets("cu_seqlens", "edges", "offsets", "packed", aligned=False, into="T")
POOL = State(
    "pool",
    "pool_rows HV K V",
    "state_dtype",
    "in_place",
    layouts={"v_first": "pool_rows HV V K"},
    label="state",
)
SLOTS = Slots(
    "homes",
    "sequences",
    "slots_dtype",
    "pooled",
    aligned=False,
    label="slots",
    into="pool_rows",
)
SEQUENCES: list[Declaration] = [OFFSETS, POOL, SLOTS]
STATE_FLAGS: list[Declaration] = [
    Flag("initial_state", "initial_state is given"),
    Flag("final_state", "output_final_state"),
    Rule(
        "not (in_place and initial_state)",
        "state and initial_state are both given; expected one, as state is read too",
    ),
    Rule("in_place or not pooled", "slots is given; expected state too, as their pool"),
]
INITIAL = Input(
    "initial",
    "sequences HV K V",
    "state_dtype",
    "initial_state",
    layouts={"v_first": "sequences HV V K"},
    label="initial_state",
)
FINAL = Output("final", "sequences HV K V", "float32", "final_state")
DECAYS: list[Declaration] = [
    Flag("per_channel", "each key channel has its own decay"),
    DerivedSize("decays", "K if per_channel else 1"),
    Scalar("scale", 0.25),
]
RATES: list[Declaration] = [
    Dtype("A_dtype", "of the decay's rate", default="float32"),
    Dtype("bias_dtype", "of dt_bias", default="A_dtype"),
]
BOUND: list[Declaration] = [
    Flag("bounded", "lower_bound is given"),
    Scalar("lower_bound", -5.0),
]
STEPS: list[Declaration] = [
    Flag("labelled", "seq_idx is given"),
    Scalar("dt_min", 0.01),
    Scalar("dt_max", 2.5),
    Scalar("scale", 1.0),
    Rule(
        "not (labelled and packed)",
        "seq_idx and cu_seqlens are both given; expected one",
    ),
]
LABELS = Input("labels", "B T", "offsets", "labelled", aligned=False, label="seq_idx")
REMEMBERS: list[Declaration] = [
    Flag("remembers", "conv_state is given", partner="in_place"),
    Flag("final_state", "output_final_state"),
    # Either state alone would continue half of the layer.
    Rule(
        "remembers or not in_place",
        "state is given without conv_state; expected both, or neither",
    ),
    Rule(
        "in_place or not remembers",
        "conv_state is given without state; expected both, or neither",
    ),
    Rule(
        "in_place or not pooled",
        "slots is given; expected state and conv_state too, as their pools",
    ),
    Rule(
        "not (in_place and final_state)",
        "output_final_state is set with state; expected one, as state becomes the final one",
    ),
    Rule(
        "not remembers or history >= W - 1",
        "conv_state holds {history} inputs; expected no fewer than the width {W}, less 1",
    ),
]
PAST = State(
    "past",
    "pool_rows D history",
    "past_dtype",
    "remembers",
    layouts={"history_first": "pool_rows history D"},
    label="conv_state",
)
