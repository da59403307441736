"""The axes, states and knobs of the mixers' serving call."""

from kernfit.spec import (
    Declaration,
    Derived,
    DerivedSize,
    Dtype,
    Flag,
    Input,
    Knob,
    Rule,
    Size,
    State,
    cdiv,
)
from kernfit.templates._declarations.tiling import FEW_TOKENS
from kernfit.templates._shared.journal import (
    COUNT,
    DRAFTED,
    ENTRIES,
    FIELDS,
    INPUT_PLACE,
    IS_EXACT,
    KEY_PLACE,
    KEY_RING,
    MANY,
    SHORT,
    input_ring,
)

OPTIONAL = "cached compact batch_invariant"
PERIPHERAL = "has_accepted has_out drafts_dtype accepted_dtype".split()
_CONSTANTS = {
    "SHORT": SHORT,
    "ENTRIES": ENTRIES,
    "KEY_RING": KEY_RING,
    "COUNT_FIELD": COUNT,
    "DRAFTED_FIELD": DRAFTED,
    "KEY_PLACE_FIELD": KEY_PLACE,
    "INPUT_PLACE_FIELD": INPUT_PLACE,
    "IS_EXACT_FIELD": IS_EXACT,
    "fields": len(FIELDS),
    "planes": 2,
    "TOKENS": SHORT // 2,  # tokens, whose k and q are the 8 columns of a product
}
HISTORY = Size(
    "history",
    "inputs that a state holds",
    samples=(7, input_ring(4, SHORT - 1), input_ring(8, 1)),
    typical=4,
)
AXES: list[Declaration] = [
    Flag("cached", "cache is given"),
    Flag("compact", "the cache is compact"),
    DerivedSize("write_planes", "1 if compact else 2"),
    Flag("has_fresh", "fresh is given"),
    Flag("has_drafts", "drafts is given"),
    Flag("has_accepted", "accepted is given"),
    Flag("has_out", "out is given"),
    Size(
        "prefills",
        "long sequences that max_length suggests",
        samples=(MANY, 0, 1),
        typical=MANY,
        varies=True,
        maximum=MANY,
    ),
    Flag("batch_invariant", "a sequence's bits depend on no other"),
    Dtype("drafts_dtype", "of drafts", ("int32", "int64")),
    Dtype("accepted_dtype", "of accepted", ("int32", "int64")),
    DerivedSize(
        "key_heads", "H"
    ),  # as a dimension of a cache alone, H would be open without one
    *(DerivedSize(name, str(it)) for name, it in _CONSTANTS.items()),
    Rule(
        "in_place or not has_fresh",
        "fresh is given; expected a cache too, or conv_state and state",
    ),
    Rule("cached or not has_drafts", "drafts is given; expected a cache too"),
    Rule("cached or not has_accepted", "accepted is given; expected a cache too"),
    Rule(
        "not cached or in_place and state_dtype == bfloat16 and past_dtype == dtype",
        "the cache is for {past_dtype}; expected one for the inputs' {dtype}",
    ),
    Rule("cached or not compact", "compact is set without a cache"),
    Rule(
        f"not cached or 2 * (W - 1) <= history and history < 2 * (W - 1) + {SHORT}",
        "the cache is for another convolution; expected one of width {W}",
    ),
    Rule(
        "not has_drafts or history > 2 * (W - 1)",
        "drafts is given; expected a cache with max_drafts above 0",
    ),
    # The entry points see to these two.
    Rule("in_place or not has_out", "out is given to kernels without a state"),
    Rule(
        f"not has_drafts or packed or T <= {SHORT}",
        "drafts of long sequences are given to kernels without cu_seqlens",
    ),
]


def channels(q: str, k: str, v: str) -> list[Declaration]:
    """Where each starts among the convolution's."""
    return [
        DerivedSize("first_q", q),
        DerivedSize("first_k", k),
        DerivedSize("first_v", v),
    ]


def _of_cache(name: str, dims: str, dtype: str, **layouts: str) -> State:
    label = f"the cache's {name}"
    return State(name, f"pool_rows {dims}", dtype, "cached", layouts, label=label)


def _for_each_sequence(name: str, dtype: str) -> Input:
    return Input(name, "sequences", dtype, f"has_{name}", aligned=False)


def tensors(result: str) -> list[Declaration]:
    """They follow the pools. `result` is the shape of the mixer's."""
    return [
        _of_cache("low_plane", "HV K V", "int16", v_first="pool_rows HV V K"),
        _of_cache("past_keys", "planes key_heads KEY_RING K", "int16"),
        _of_cache("past_writes", "write_planes HV ENTRIES V", "int16"),
        _of_cache("past_decays", "HV ENTRIES decays", "float32"),
        _of_cache("cursors", "HV fields", "int32"),
        _for_each_sequence("fresh", "bool"),
        _for_each_sequence("drafts", "drafts_dtype"),
        _for_each_sequence("accepted", "accepted_dtype"),
        State("out", result, "dtype", "has_out"),
        Derived("returns", "not has_out"),
    ]


# The sequences that chunks take, as far as the host can tell. Steps run beside them:
# where those take longer, they fill the GPU as more sequences would.
SWEPT = f"min(sequences, prefills) if packed and in_place and 0 < prefills and prefills < {MANY} and 5 * sequences <= T else sequences"


def all_fit_a_step(
    T: int, packed: bool, sequences: int, prefills: int, batch_invariant: bool
) -> bool:
    """Whether a call with states can do without chunks. A step takes any length, slowly."""
    likely = packed and (prefills == 0 or T < sequences + SHORT)
    return T <= SHORT or likely and not batch_invariant


def heads_in_turn(group: int, V: int, sequences: int, HV: int, processors: int) -> int:
    """The value heads of one program, which share its q and k. A small batch needs the programs more."""
    room = sequences * HV * min(V, 128) // (512 * processors)
    room = 2 if room == 3 else room  # groups are mostly even
    return max(1, min(group, room, cdiv(256, max(V, 1))))


def knobs(unstable: str = "False") -> list[Declaration]:
    """Where the recurrence is `unstable`, its errors never fade."""
    exact = f"dtype != bfloat16 or precision is not None or erases and K <= 16 or {unstable}"
    return [
        Rule(
            f"not compact or not ({exact})",
            "this call multiplies as fp32; expected a cache that is not compact",
        ),
        Knob("all_fit_a_step", all_fit_a_step),
        Knob(
            "decoding",
            f"all_fit_a_step if in_place else {FEW_TOKENS} and not batch_invariant",
        ),
        Knob("EXACT", exact),
        Knob(
            "STEP_PRECISION",
            f"'ieee' if precision == 'ieee' or {unstable} else 'split'",
        ),
        Knob("HEAD_K", "max(32, next_power_of_2(K))"),
        Knob("HEAD_V", "max(32, next_power_of_2(V))"),
        Knob("HEAD_ROWS", "max(32, min(HEAD_K, (4096 if EXACT else 16384) // HEAD_V))"),
        Knob("JOURNAL_WARPS", "min(HEAD_V // 32, 8)", (2, 4, 8)),
        Knob("STRIPS", "min(JOURNAL_WARPS, HEAD_V // 16)"),
        Knob("LANES", "8 * STRIPS"),
        Knob("V_RUN", "HEAD_V // LANES"),
        Knob("K_RUN", "max(2, min(8, HEAD_K // LANES))"),
        Knob("WINDOW", "next_power_of_2(W)"),
        Knob("FOLD_PARTS", "min(JOURNAL_WARPS, HEAD_K // 32)"),
        Knob("FOLD_COLUMNS", "HEAD_K // FOLD_PARTS"),
        Knob("FOLD_ROWS", "32 if FOLD_COLUMNS == 32 else 16"),
        Knob(
            "JOURNAL_REGISTERS",
            "168 if HEAD_K <= 128 and HEAD_V <= 128 and not (EXACT or generic) else None",
            (None, 128, 168),
        ),
        Knob("heads_in_turn", heads_in_turn, (1, 2, 4, 8)),
    ]
