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
    IS_EXACT,
    KEY_RING,
    MANY,
    POSITION,
    SHORT,
    input_ring,
)

OPTIONAL = "cached batch_invariant"
PERIPHERAL = "has_accepted has_out drafts_dtype accepted_dtype".split()
_CONSTANTS = {
    "SHORT": SHORT,
    "ENTRIES": ENTRIES,
    "KEY_RING": KEY_RING,
    "COUNT_FIELD": COUNT,
    "DRAFTED_FIELD": DRAFTED,
    "POSITION_FIELD": POSITION,
    "IS_EXACT_FIELD": IS_EXACT,
    "fields": 4,
    "planes": 2,
}
HISTORY = Size(
    "history",
    "inputs that a state holds",
    samples=(7, input_ring(4), KEY_RING),
    typical=4,
)
AXES: list[Declaration] = [
    Flag("cached", "cache is given"),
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
    Rule(
        f"not cached or history == {KEY_RING} or history == {input_ring(2)} and W - 1 + {SHORT} <= history",
        "the cache is for a narrower convolution; expected one of width {W}",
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


def _of_cache(name: str, dims: str, dtype: str) -> State:
    return State(
        name, f"pool_rows {dims}", dtype, "cached", label=f"the cache's {name}"
    )


def _for_each_sequence(name: str, dtype: str) -> Input:
    return Input(name, "sequences", dtype, f"has_{name}", aligned=False)


def tensors(result: str) -> list[Declaration]:
    """They follow the pools. `result` is the shape of the mixer's."""
    return [
        _of_cache("low_plane", "HV K V", "int16"),
        _of_cache("past_keys", "key_heads planes KEY_RING K", "int16"),
        _of_cache("past_writes", "HV planes ENTRIES V", "int16"),
        _of_cache("past_decays", "HV ENTRIES decays", "float32"),
        _of_cache("cursors", "HV fields", "int32"),
        _for_each_sequence("fresh", "bool"),
        _for_each_sequence("drafts", "drafts_dtype"),
        _for_each_sequence("accepted", "accepted_dtype"),
        State("out", result, "dtype", "has_out"),
        Derived("returns", "not has_out"),
    ]


# The sequences that chunks take, as far as the host can tell.
SWEPT = f"min(sequences, prefills) if packed and in_place and 0 < prefills and prefills < {MANY} else sequences"


def all_fit_a_step(
    T: int, packed: bool, sequences: int, prefills: int, batch_invariant: bool
) -> bool:
    """Whether a call with states can do without chunks. A step takes any length, slowly."""
    likely = packed and (prefills == 0 or T < sequences + SHORT)
    return T <= SHORT or likely and not batch_invariant


def heads_in_turn(group: int, V: int, sequences: int, HV: int, processors: int) -> int:
    """The value heads of one program, which share its q and k. A small batch needs the programs more."""
    room = sequences * HV // (4 * processors)
    return max(1, min(group, room, cdiv(256, max(V, 1))))


def knobs(unstable: str = "False") -> list[Knob]:
    """Where the recurrence is `unstable`, its errors never fade."""
    return [
        Knob("all_fit_a_step", all_fit_a_step),
        Knob(
            "decoding",
            f"all_fit_a_step if in_place else {FEW_TOKENS} and not batch_invariant",
        ),
        Knob(
            "EXACT",
            f"dtype != bfloat16 or precision is not None or erases and K <= 16 or {unstable}",
        ),
        Knob(
            "STEP_PRECISION",
            f"'ieee' if precision == 'ieee' or {unstable} else 'split'",
        ),
        Knob("HEAD_K", "max(16, next_power_of_2(K))"),
        Knob("HEAD_V", "max(32, next_power_of_2(V))"),
        Knob("HEAD_ROWS", "max(16, min(HEAD_K, (4096 if EXACT else 16384) // HEAD_V))"),
        Knob(
            "JOURNAL_WARPS",
            "2 if HEAD_V <= 64 and not EXACT else 4 if HEAD_V <= 256 else 8",
            (2, 4, 8),
        ),
        Knob(
            "JOURNAL_REGISTERS",
            "168 if HEAD_K <= 128 and HEAD_V == 128 and not (EXACT or generic) else None",
            (None, 128, 168),
        ),
        Knob("heads_in_turn", heads_in_turn, (1, 2, 4, 8)),
    ]
