"""The knobs of the kernels in `_shared/kernels/chunks`."""

from collections.abc import Sequence

from kernfit.spec import Knob, cdiv, next_power_of_2
from kernfit.templates._declarations.gpus import TENSOR_MEMORY


def products(
    dtype: str,
    precision: str | None,
    K: int,
    erases: bool,
    per_channel: bool,
    exacting: bool,
) -> str | None:
    """Short keys are too much alike for a delta rule in 16 bits."""
    if precision == "ieee" and per_channel:
        return "split"  # see "Narrow tiles on Hopper" in docs/design.md
    if precision is not None or dtype == "float32" or erases and K <= 16:
        return precision or "split"
    if dtype == "float16":
        return "split" if exacting else "scaled"
    return None


def chunk(
    fine: str,
    work: str,
    KEYS: int,
    per_channel: bool,
    shared_memory: int,
    tensor_memory: bool,
    generic: bool,
) -> int:
    """A chunk's q and k must leave room for the rest. Only a generic variant has to fit."""
    if fine == "float32":
        return 32 if KEYS <= 128 else 16
    if generic and per_channel and tensor_memory:
        return 32  # whose products stay in registers: those of 64 can overflow it
    roomy = not generic or shared_memory > 200_000
    return 64 if KEYS <= 128 or roomy and work == "bfloat16" and not per_channel else 32


def key_slice(CHUNK: int, KEYS: int, PRECISION: str | None) -> int:
    """Only Hopper's products on whole chunks of 64 keep their operands out of registers."""
    return KEYS if CHUNK == 64 and KEYS <= 128 else 32 if PRECISION == "ieee" else 64


def head_group(group: int, erases: bool, per_channel: bool, TEAM_LIMIT: int) -> int:
    """The value heads of one key head that a chunk's program takes."""
    if per_channel:
        return 1
    if erases:
        return group
    size = max(1, min(group, TEAM_LIMIT))
    while group % size:
        size -= 1
    return size


def gate_group(HV: int) -> int:
    """Those whose gates a chunk's program takes."""
    return head_group(HV, False, False, 16)


def columns(
    CHUNK: int,
    K: int,
    V: int,
    sweeps: int,
    processors: int,
    generic: bool,
    erases: bool,
    tensor_memory: bool,
    batch_invariant: bool,
    PIPELINED: bool,
    WIDENS: bool,
    PIPELINED_GRADIENTS: bool,
) -> int:
    """The narrowest tile whose programs all run at once, if there is one."""
    if PIPELINED:
        return 128 if WIDENS else 64
    if batch_invariant:
        sweeps = 2 * processors
    if erases and tensor_memory and CHUNK == 16:
        return 32  # the split products of 64 columns overflow it
    if CHUNK < 64 or K > 128:
        return 64
    if (
        not (generic or erases and PIPELINED_GRADIENTS)
        and K == 128
        and processors < 2 * sweeps * cdiv(V, 32)
        and sweeps * cdiv(V, 32) <= processors
    ):
        return 32  # see "Narrow tiles on Hopper" in docs/design.md
    if erases and tensor_memory:
        return 64  # the products of 128 columns overflow it
    return 128 if V > 64 and sweeps * cdiv(V, 64) > processors else 64


def parts(
    T: int,
    KEYS: int,
    V: int,
    COLS: int,
    sequences: int,
    HV: int,
    processors: int,
    erases: bool,
) -> int:
    """Splitting a delta rule more than doubles its work, so it takes many parts to pay."""
    places = processors if erases or KEYS > 64 else 2 * processors
    room = places // max(1, max(1, sequences) * HV * cdiv(V, COLS))
    wanted = min(room, T // 256, 16)
    return wanted if wanted >= (4 if erases else 3) else 1


def adjoint_parts(
    T: int, sequences: int, HV: int, processors: int, packed: bool
) -> int:
    """One wave of segments if that fills the GPU, and else four, which cost more starts and second sweeps."""
    ragged = packed and sequences > 1
    heads = max(1, HV if ragged else sequences * HV)
    count = max(1, processors // heads)
    if ragged or 5 * heads * count < 4 * processors * cdiv(heads * count, processors):
        count = max(count, min(4 * processors // heads, T // 1024))
    return max(1, min(count, T // 128))


def strip(
    V: int, K: int, sequences: int, HV: int, processors: int, batch_invariant: bool
) -> int:
    """The columns of a decoding program. A small batch is bound by latency."""
    small = sequences * HV * V < 128 * processors and not batch_invariant
    wanted = 16 if small else 32 if K > 128 else 64
    return min(wanted, next_power_of_2(V))


_ON_HOPPER = "not generic and dtype == bfloat16 and PRECISION is None and K == 128 and gluon_capability == 90"


def _pipeline(fits: str, pays: str, widens: str, instead: str = "False") -> list[Knob]:
    """For `chunks/pipelined_sweep.py.jinja`. Where `instead` holds, another schedule in Gluon is used."""
    return [
        Knob("PIPELINES", f"{pays} or {instead}", (True, False)),
        Knob(
            "PIPELINED",
            f"{_ON_HOPPER} and {fits} and PIPELINES and not (batch_invariant or {instead})",
        ),
        Knob("WIDENS", widens),
    ]


def _repays(tokens_an_sm: str) -> str:
    """A pipeline takes a while to start. A mixer's also keeps a batch's steps from running beside it."""
    return f"{tokens_an_sm} * processors * swept + (64 * sequences if stages else 0) <= B * T"


DELTA_PIPELINE = [
    # With fewer heads, a portable `prepare` that also convolves keeps up with the sweep.
    Knob("has_many_heads", "processors < 7 * sweeps"),
    # What `recurrences/delta_rule/fused.py.jinja` serves. In place it copies each state, and a packed batch may have thousands.
    Knob(
        "is_solvable",
        "GLUON_PREPARE and V == 128 and l2norm and not (per_channel or batch_invariant) "
        "and (not in_place or has_many_heads and not (packed or cached))",
    ),
    # A head takes one SM. The longest of a few packed sequences may have most of the tokens.
    Knob(
        "FUSES",
        "20 * sweeps >= (38 if packed else 11) * processors and B * T >= 192 * sequences",
        (True, False),
    ),
    # `prepare` runs on the SMs that the sweep leaves. One that convolves needs more of them.
    # KDA's needs yet more, and else goes first.
    Knob("convolves_ahead", "stages and not (per_channel or is_solvable)"),
    Knob("wanted_sms", "(3 if convolves_ahead else 2) * sweeps"),
    Knob(
        "OVERLAPS",
        "10 * sweeps <= 3 * processors and l2norm and not in_place if per_channel else wanted_sms <= processors",
        (True, False),
    ),
    # Segments repay their transitions from 4,096 tokens on. By SMs, so that `verify` reaches them.
    Knob("may_split", "T >= 31 * processors"),
    # On so few tokens, `prepare` goes first too.
    Knob(
        "is_brief",
        "is_solvable and not in_place and 2 * sweeps <= processors "
        "and B * T >= (256 if 8 * sweeps <= processors else 384) * sequences "
        "and (B * T < 7 * processors * sequences or 12 * sweeps <= processors and not may_split)",
    ),
    *_pipeline(
        "V == 128",
        f"is_brief or {_repays('(16 if stages and not is_solvable else 7)')} "
        "and (processors < (9 if may_split else 12) * sweeps or per_channel and T <= (8192 if OVERLAPS else 4096)) "
        "and 8 * wanted_sms <= (9 if convolves_ahead else 8) * processors",
        "OVERLAPS and processors < (5 * sweeps if per_channel else 2 * wanted_sms) and not is_brief",
        instead="is_solvable and (FUSES or 9 * sweeps <= processors and may_split)",
    ),
    Knob(
        "STAGED_PREPARE", f"{_ON_HOPPER} and is_solvable and PIPELINES and not is_brief"
    ),
    # That slows the sweep, by as much as convolving a few heads apart takes.
    Knob(
        "CONVOLVES_IN_SWEEP",
        "stages and STAGED_PREPARE and has_many_heads",
        (True, False),
    ),
]
_PORTABLE_PREPARE = [
    Knob(name, "False") for name in ("STAGED_PREPARE", "FUSES", "is_brief")
]
SSD_PIPELINE = [
    *_pipeline(
        "V == 64 and not labelled",
        f"{_repays('7')} and processors < 3 * sweeps and (not packed or sweeps <= 2 * processors)",
        "False",
    ),
    Knob("CONVOLVES_IN_SWEEP", "stages and processors < 2 * sweeps", (True, False)),
    *_PORTABLE_PREPARE,
]
_NO_PIPELINE = (Knob("PIPELINED", "False"), Knob("WIDENS", "False"), *_PORTABLE_PREPARE)
_GRADIENTS_PIPELINE = [
    # The delta rule's and KDA's programs take a while to start.
    Knob(
        "PIPELINES",
        "not erases or (B * T * HV >= 64 * processors if per_channel "
        "else B * T * HV >= 180 * processors and B * T >= 192 * sequences)",
        (True, False),
    ),
    # There a key head's value heads round their sum one after another, so they must be few.
    Knob(
        "PIPELINED_GRADIENTS",
        f"{_ON_HOPPER} and PIPELINES and (V == 128 and (per_channel or group <= 8) if erases "
        "else V > 0 and V % 64 == 0 and not (per_channel or labelled or l2norm))",
    ),
    Knob(
        "PIPELINED_SWEEPS",
        "B * T >= (512 if erases else 256) * sequences",
        (True, False),
    ),
    # From as many heads on as forwards: `sweeps` counts both directions.
    Knob(
        "CONVOLVES_IN_SWEEP",
        "stages and erases and 2 * processors < 7 * sweeps",
        (True, False),
    ),
    Knob("adjoint_parts", adjoint_parts, (1, 2, 4, 8, 16)),
]
_NO_GRADIENTS = [Knob("PIPELINED_GRADIENTS", "False"), Knob("adjoint_parts", "1")]

# A program of Hopper's gradients takes a whole SM, and a short call should have some for each.
_GRADIENTS_TEAM = (
    "32 if B * T * HV >= 4096 * processors "
    f"else 5 if {_ON_HOPPER} and B * T * HV < 2048 * processors else 16"
)


def chunks(
    backward: bool = False,
    swept: str = "sequences",
    pipeline: Sequence[Knob] = _NO_PIPELINE,
) -> list[Knob]:
    turns = "(erases or per_channel) and " if backward else ""
    limit = _GRADIENTS_TEAM if backward else "16"
    registers = 128 if backward else 96
    cuts = [] if backward else [Knob("wanted_parts", parts, (1, 2, 4, 8, 16))]
    segments = "1" if backward else "1 if erases else wanted_parts"
    return [
        # The gradients of steep and of gentle channels together outrange fp16.
        Knob("exacting", "splits_fp16 or per_channel" if backward else "splits_fp16"),
        Knob("PRECISION", products),
        # Sums as a product takes them, which outgrow fp16; the inverse; and q, k and v.
        Knob("work", "bfloat16 if PRECISION is None else float32"),
        Knob("fine", "float16 if PRECISION in (None, 'scaled') else float32"),
        Knob("operand", "dtype if fine == float16 else float32"),
        # Narrower tiles go wrong on Hopper: see docs/design.md.
        Knob("fewest", "128 if erases and per_channel and fine == float16 else 64"),
        Knob("KEYS", "max(fewest, next_power_of_2(K))"),
        TENSOR_MEMORY,
        Knob("CHUNK", chunk),
        Knob("SLICE", key_slice),
        Knob("TEAM_LIMIT", limit, (4, 8, 16, 32)),
        Knob("GROUP", head_group),
        Knob("swept", swept),
        Knob("sweeps", f"{1 + backward} * swept * HV"),
        Knob("PREPARE_WARPS", "4 if CHUNK == 64 else 2"),
        Knob(
            "PREPARE_REGISTERS",
            f"None if CHUNK < 64 else 168 if erases or l2norm else {registers}",
            (None, 96, 128, 168),
        ),
        Knob(
            "GLUON_PREPARE",
            "not per_channel or B * T * HV >= 128 * processors",
            (True, False),
        ),
        *pipeline,
        *(_GRADIENTS_PIPELINE if backward else _NO_GRADIENTS),
        Knob(
            "STAGED_CHANNELS",
            f"{_ON_HOPPER} and erases and per_channel and l2norm and GLUON_PREPARE and not batch_invariant",
        ),
        Knob("GATE_GROUP", gate_group),
        Knob("COLS", columns, (32, 64, 128)),
        Knob(
            "TRANSPOSED",
            turns + "CHUNK == 64 and COLS >= 64 and KEYS <= 128",
            (True, False),
        ),
        Knob(
            "WARPS",
            "8 if COLS * max(256, KEYS * itemsize(fine)) > 16384 else 4",
            (4, 8),
        ),
        *cuts,
        # Making descriptors takes a program a few microseconds, which only a long sweep repays.
        Knob(
            "TENSOR_MAPS",
            f"T >= 1024 * (swept if packed else {segments}) and not batch_invariant",
            (True, False),
        ),
        # The amplification at which errors come near the tolerance: see conditioning.py.jinja.
        Knob("MAX_AMPLIFICATION", "16.0 if PRECISION in ('split', 'ieee') else 8.0"),
        Knob("VALUES", "32 if KEYS <= 128 else 16"),  # a program's columns in float64
        Knob("STAGES", "3 if work == bfloat16 else 2", (1, 2, 3, 4)),
    ]


SWEEP = chunks(False)
FEW_TOKENS = "T <= (2 * sequences if packed else 4)"
DECODING = Knob("decoding", FEW_TOKENS)
STEP = [
    Knob("TALL", "next_power_of_2(K)"),
    Knob("STRIP", strip, (8, 16, 32, 64, 128)),
    # A mixer on a 16-bit state is bound by the work that each warp repeats.
    Knob("of_warp", "4096 if stages and itemsize(state_dtype) == 2 else 2048"),
    Knob("STEP_WARPS", "max(1, min(8, STRIP * TALL // of_warp))", (1, 2, 4, 8)),
]
GRADIENTS = [
    *chunks(True),
    Knob("PAIR_DEPTH", "64 if CHUNK == 64 else 32", (64, 128)),
    Knob("PAIR_STAGES", "3", (1, 2, 3)),
    Knob("DEPTH", "16 if PRECISION == 'ieee' else CHUNK"),
    Knob("GRADIENT_WARPS", "4 if CHUNK == 64 else 2"),
    Knob("GRADIENT_STAGES", "2 if erases else 3 if per_channel else 4", (1, 2, 3, 4)),
    Knob("BAND", "64 if CHUNK == 64 else 32"),  # no wider: see docs/design.md
]
