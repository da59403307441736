"""Mamba-1's scan, in which each number of a state has its own decay."""

from dataclasses import replace

from kernfit.spec import (
    Backward,
    Derived,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Input,
    Output,
    Rule,
    Size,
    Switch,
)
from kernfit.templates._declarations import recurrences, selective_scan

SPAN = 128  # tokens between the states that a forward pass keeps for the gradients
CHANNELS_FIRST = {"time_last": "B channels T"}
PROJECTION = {"time_last": "B groups N T"}

FAMILY = Family(
    doc="h = exp(A * dt) * h + outer(dt * x, B);  y = (h @ C + D * x) * silu(z)",
    independent=[recurrences.BATCH],
    tolerance=recurrences.TOLERANCE,
    peripheral="dt_dtype projection_dtype A_dtype skip_dtype bias_dtype offsets".split(),
    declarations=[
        Dtype("dtype", "of x, z and the output"),
        Dtype("dt_dtype", "of dt", default="dtype"),
        Dtype("projection_dtype", "of B and C", default="dtype"),
        Dtype("skip_dtype", "of D", default="float32"),
        *recurrences.RATES,
        Size("B", "batch", samples=(2, 1), typical=4, varies=True),
        Size("T", "tokens", samples=(19, 1), reaches=(520,), typical=2048, varies=True),
        Size("channels", "of x", samples=(6, 70), typical=5120),
        Size(
            "groups",
            "of channels that share B and C",
            default=1,
            samples=(1, 2),
            typical=1,
        ),
        Size(
            "N",
            "size of a channel's state",
            samples=(16, 3),
            reaches=(20,),
            typical=16,
            maximum=256,
        ),
        *recurrences.BATCHING,
        Flag("projects", "B and C are given"),
        Flag("dt_softplus", "dt passes through softplus"),
        Flag("has_dt_bias", "dt_bias is given"),
        Flag("has_skip", "D is given"),
        Flag("has_z", "z is given"),
        *recurrences.STATE_FLAGS,
        *recurrences.never("cached TAKES_FRESH LISTED"),
        Rule(
            "groups > 0 and channels % groups == 0",
            "there are {channels} channels; expected a multiple of the {groups} groups",
        ),
        DerivedSize("width", "channels // max(1, groups)"),
        DerivedSize("heads", "1"),  # as states.py.jinja has them
        DerivedSize(
            "spans",
            f"sequences + cdiv(T, {SPAN}) if packed else B * max(1, cdiv(T, {SPAN}))",
        ),
        DerivedSize("SPAN", str(SPAN)),
        Input("x", "B T channels", layouts=CHANNELS_FIRST),
        Input("dt", "B T channels", "dt_dtype", layouts=CHANNELS_FIRST),
        Input("A", "channels N", "A_dtype"),
        Input(
            "k", "B T groups N", "projection_dtype", "projects", PROJECTION, False, "B"
        ),
        Input(
            "q", "B T groups N", "projection_dtype", "projects", PROJECTION, False, "C"
        ),
        Input("skip", "channels", "skip_dtype", "has_skip", aligned=False, label="D"),
        Input("z", "B T channels", "dtype", "has_z", CHANNELS_FIRST),
        Input("dt_bias", "channels", "bias_dtype", "has_dt_bias", aligned=False),
        replace(recurrences.INITIAL, shape="sequences heads channels N", layouts={}),
        recurrences.OFFSETS,
        replace(recurrences.POOL, shape="pool_rows heads channels N", layouts={}),
        recurrences.SLOTS,
        Switch("saving"),
        Output("y", "B T channels"),
        replace(recurrences.FINAL, shape="sequences heads channels N"),
        Output("checkpoints", "spans channels N", "float32", "saving", public=False),
        *selective_scan.FORWARD,
    ],
)
BACKWARD = Backward(
    [
        Derived("SHARE", "bfloat16 if dtype == bfloat16 else float32"),
        *selective_scan.GRADIENTS,
    ],
    saved={"checkpoints": None},
    strided=["y"],
    slack=2,
)
