"""Mamba-2's scan, as a gated attention in which C is q, B is k and x is v."""

from kernfit.spec import Backward, Derived, Dtype, Family, Flag, Input, Output, Switch
from kernfit.templates._declarations import recurrences, tiling

FAMILY = Family(
    doc="S *= exp(A * dt);  S += outer(B, dt * x);  y = (C @ S + D * x) * silu(z)",
    independent=recurrences.INDEPENDENT,
    tolerance=recurrences.TOLERANCE,
    relaxed=recurrences.RELAXED,
    peripheral="dt_dtype skip_dtype A_dtype bias_dtype offsets".split(),
    declarations=[
        Dtype("dtype", "of x, B, C, z and the output"),
        Dtype("dt_dtype", "of dt", default="dtype"),
        Dtype("skip_dtype", "of D", default="float32"),
        *recurrences.HEADS,
        *recurrences.RATES,
        *recurrences.STEPS,
        Flag("dt_softplus", "dt passes through softplus"),
        Flag("has_dt_bias", "dt_bias is given"),
        Flag("has_skip", "D is given"),
        Flag("has_z", "z is given"),
        *recurrences.STATE_FLAGS,
        *recurrences.properties(
            recurrences.SSD, optional="has_dt_bias labelled has_skip initial_state"
        ),
        *recurrences.never("A_is_log"),
        Input("v", "B T HV V", label="x"),
        Input("dt", "B T HV", "dt_dtype", aligned=False),
        Input("A", "HV", "A_dtype", aligned=False),
        Input("k", "B T H K", label="B"),
        Input("q", "B T H K", label="C"),
        Input("skip", "HV V", "skip_dtype", "has_skip", {"per_head": "HV"}, False, "D"),
        Input("z", "B T HV V", "dtype", "has_z"),
        Input("dt_bias", "HV", "bias_dtype", "has_dt_bias", aligned=False),
        recurrences.INITIAL,
        recurrences.LABELS,
        *recurrences.SEQUENCES,
        Switch("saving"),
        Derived("has_ungated", "saving and has_z"),
        Output("y", "B T HV V"),
        recurrences.FINAL,
        Output("ungated", "B T HV V", "dtype", "has_ungated", public=False),
        *tiling.chunks(pipeline=tiling.SSD_PIPELINE),
        tiling.DECODING,
        *tiling.STEP,
    ],
)
BACKWARD = Backward(
    tiling.GRADIENTS, saved={"ungated": "has_z"}, strided=["y"], slack=2
)
