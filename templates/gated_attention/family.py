"""Linear attention whose state decays: GLA, simple GLA and retention."""

from kernfit.spec import Backward, Dtype, Family, Input, Output
from kernfit.templates._declarations import recurrences, tiling

FAMILY = Family(
    doc="S *= exp(g);  S += outer(k, v);  o = scale * q @ S",
    independent=recurrences.INDEPENDENT,
    tolerance=recurrences.TOLERANCE,
    relaxed=recurrences.RELAXED,
    peripheral="g_dtype offsets".split(),
    declarations=[
        Dtype("dtype", "of q, k, v and the output"),
        Dtype("g_dtype", "of g", default="float32"),
        *recurrences.HEADS,
        *recurrences.DECAYS,
        *recurrences.STATE_FLAGS,
        *recurrences.properties(
            recurrences.GATED_ATTENTION, optional="per_channel initial_state"
        ),
        Input("q", "B T H K"),
        Input("k", "B T H K"),
        Input("v", "B T HV V"),
        Input("g", "B T HV decays", "g_dtype", layouts={"per_head": "HV decays"}),
        recurrences.INITIAL,
        *recurrences.SEQUENCES,
        Output("o", "B T HV V"),
        recurrences.FINAL,
        *tiling.SWEEP,
        tiling.DECODING,
        *tiling.STEP,
    ],
)
BACKWARD = Backward(tiling.GRADIENTS, strided=["o"], slack=2)
