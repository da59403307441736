"""The gated delta rule: a pass over chunks side by side, then a sweep of the state."""

from kernfit.spec import Backward, Dtype, Family, Flag, Input, Output, Rule
from kernfit.templates._declarations import recurrences, tiling

FAMILY = Family(
    doc="S *= exp(g);  S += outer(k, beta * (v - k @ S));  o = scale * q @ S",
    independent=recurrences.INDEPENDENT,
    tolerance=recurrences.TOLERANCE,
    relaxed=recurrences.RELAXED,
    peripheral="g_dtype beta_dtype A_dtype bias_dtype offsets".split(),
    kin="delta_layer",
    declarations=[
        Dtype("dtype", "of q, k, v and the output"),
        Dtype("g_dtype", "of g", default="float32"),
        Dtype("beta_dtype", "of beta", default="dtype"),
        *recurrences.HEADS,
        recurrences.FEW_VALUE_HEADS,
        *recurrences.RATES,
        *recurrences.DECAYS,
        *recurrences.BOUND,
        Flag("has_g", "g is given", (True, False)),
        Flag("has_A_log", "A_log is given"),
        Flag("has_dt_bias", "dt_bias is given"),
        Flag("beta_activation", "of beta", (None, "sigmoid", "twice_sigmoid")),
        Flag("l2norm", "q and k are normalized"),
        *recurrences.STATE_FLAGS,
        Rule("has_g or not has_A_log", "A_log is given; expected g too"),
        Rule("has_g or not per_channel", "per_channel is set; expected g too"),
        Rule("has_A_log or not has_dt_bias", "dt_bias is given; expected A_log too"),
        Rule("has_A_log or not bounded", "lower_bound is given; expected A_log too"),
        *recurrences.properties(
            recurrences.DELTA_RULE,
            optional="has_g per_channel has_A_log has_dt_bias l2norm initial_state",
        ),
        Input("q", "B T H K"),
        Input("k", "B T H K"),
        Input("v", "B T HV V"),
        Input("g", "B T HV decays", "g_dtype", "has_g"),
        Input("beta", "B T HV", "beta_dtype", aligned=False),
        Input("A_log", "HV", "A_dtype", "has_A_log", aligned=False),
        Input("dt_bias", "HV decays", "bias_dtype", "has_dt_bias", aligned=False),
        recurrences.INITIAL,
        *recurrences.SEQUENCES,
        Output("o", "B T HV V"),
        recurrences.FINAL,
        *tiling.chunks(pipeline=tiling.DELTA_PIPELINE),
        tiling.DECODING,
        *tiling.STEP,
    ],
)
BACKWARD = Backward(tiling.GRADIENTS, strided=["o"], slack=2)
