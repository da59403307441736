"""A diagonal state-space model, with chunks of the recurrence as matrix products."""

from kernfit.spec import (
    FLOATS,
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
    Rule,
    Size,
    Slots,
    State,
)
from kernfit.templates._declarations.gpus import TENSOR_MEMORY

CALL: list[Declaration] = [
    Dtype("dtype", "of u and y"),
    Dtype("coefficients", "of A, B and C", (*FLOATS, "complex64"), default="float32"),
    Dtype("skip_dtype", "of D", default="float32"),
    Size("batch", "sequences", samples=(18, 2, 1), typical=16, varies=True),
    Size("H", "heads", samples=(2, 1), typical=1024),
    Size("N", "states a head", samples=(12, 5, 140), typical=64),
    Size(
        "L", "steps", samples=(150, 4300, 3), reaches=(8300,), typical=4096, varies=True
    ),
    Size("pool_size", "states to choose from", samples=(20,), typical=128, varies=True),
    Flag("skip", "D is given"),
    Flag("initial_state", "initial_state is given"),
    Flag("final_state", "output_final_state"),
    Flag("precision", "of fp32 products", ("split", "ieee", "tf32")),
    Flag("in_place", "state is given"),
    Flag("pooled", "slots is given"),
    Dtype("pool_dtype", "of state", (*FLOATS, "complex64"), default="coefficients"),
    Dtype("slots_dtype", "of slots", ("int32", "int64")),
    Rule(
        "not (in_place and initial_state)",
        "state and initial_state are both given; expected one, as state is read too",
    ),
    Rule("in_place or not pooled", "slots is given; expected state too, as their pool"),
    Rule(
        "not in_place or (pool_dtype == complex64) == (coefficients == complex64)",
        "state has dtype {pool_dtype}, and A, B and C have {coefficients}; "
        "expected all complex or all real",
    ),
    DerivedSize("pool_rows", "pool_size if pooled else batch"),
    Derived("is_complex", "coefficients == complex64"),
    Derived("state_dtype", "complex64 if coefficients == complex64 else float32"),
    Input(
        "u", "batch H L", layouts={"shared": "batch L", "channels_last": "batch L H"}
    ),
    Input("A", "H N", "coefficients"),
    Input("B", "H N", "coefficients"),
    Input("C", "H N", "coefficients"),
    Input("D", "H", "skip_dtype", "skip", aligned=False),
    Input(
        "initial", "batch H N", "state_dtype", "initial_state", label="initial_state"
    ),
    State("pool", "pool_rows H N", "pool_dtype", "in_place", label="state"),
    Slots(
        "homes",
        "batch",
        "slots_dtype",
        "pooled",
        aligned=False,
        label="slots",
        into="pool_rows",
    ),
]
KNOBS = [
    # States outgrow fp16, and modes that cancel need more than its 11 bits.
    Knob("work", "bfloat16 if dtype == bfloat16 else float32"),
    Knob("PRECISION", "None if dtype == bfloat16 else precision"),
    Knob("STATES", "max(16, next_power_of_2(N))"),
    Knob("CHUNK", "64 if dtype == bfloat16 else 32", (16, 32, 64, 128)),
    Knob("WARPS", "4", (1, 2, 4, 8)),
    Knob("STAGES", "5", (1, 2, 3, 4, 5, 6)),
    Knob(
        "SWEEP",
        "L <= 512 or batch >= 6 and H * cdiv(batch, 16) >= processors",
        (True, False),
    ),
    # Unrolled, Triton keeps a sweep's tables in registers, for which only these have room.
    Knob(
        "lean",
        "work == bfloat16 and not is_complex and STATES <= 64 and not final_state and not in_place",
    ),
    Knob("UNROLL", "2 if lean else 1", (1, 2)),
    Knob("REGISTERS", "128 if lean else None", (None, 96, 128, 168)),
    Knob("SCAN_CHUNK", "64", (32, 64)),
    TENSOR_MEMORY,
    # Wide fp32 scans overflow it. Only a generic variant has to fit.
    Knob("cramped", "generic and work == float32 and tensor_memory"),
    # Narrower tiles are a risk on Hopper: see docs/design.md.
    Knob(
        "SCAN_CHUNKS",
        "32 if cramped else 64 if is_complex or L <= 4096 else 128",
        (16, 32, 64, 128),
    ),
    Knob("SCAN_STATES", "64", (16, 32, 64, 128)),
    Knob("SCAN_WARPS", "4", (2, 4, 8)),
    Knob("SCAN_STAGES", "1", (1, 2, 3, 4)),
]

FAMILY = Family(
    doc="x[t] = A * x[t - 1] + B * u[t];  y[t] = Re(sum(C * x[t])) + D * u[t]",
    independent=["batch pool_rows", "H"],
    tolerance={"float32": 1e-4, "complex64": 1e-4, "float16": 1e-3, "bfloat16": 1e-2},
    relaxed={"precision == 'tf32'": 4e-3},
    declarations=[
        *CALL,
        Output("y", "batch H L"),
        Output("final", "batch H N", "state_dtype", "final_state"),
        *KNOBS,
    ],
)

BACKWARD = Backward(
    [
        *KNOBS,
        Knob("SPAN", "64 if dtype == bfloat16 else 32", (16, 32, 64)),
        Knob("SUM_STATES", "32 if is_complex else 64", (16, 32, 64, 128)),
        Knob("SUM_WARPS", "4", (1, 2, 4, 8)),
    ]
)
