"""All that lies between the projections of a Gated DeltaNet or KDA layer."""

from kernfit.spec import (
    Backward,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Input,
    Knob,
    Output,
    Scalar,
    Switch,
)
from kernfit.templates._declarations import recurrences, serving, tiling
from kernfit.templates.causal_conv1d import family as convolution
from kernfit.templates.gated_rms_norm import family as norm


def heads_at_once(
    group: int,
    TALL: int,
    WIDE: int,
    sequences: int,
    H: int,
    processors: int,
    batch_invariant: bool,
) -> int:
    """The value heads that a decoding program holds at once: a small batch is bound by latency."""
    small = sequences * H <= processors and not batch_invariant
    return 2 if group > 1 and TALL * WIDE <= 16384 and small else 1


FAMILY = Family(
    doc="convolution, SiLU, L2 norms, gates, delta rule and gated norm",
    independent=[recurrences.BATCH],
    tolerance=recurrences.TOLERANCE,
    relaxed=recurrences.RELAXED,
    peripheral=[
        *"W g_dtype beta_dtype weight_dtype norm_dtype A_dtype bias_dtype offsets".split(),
        *serving.PERIPHERAL,
    ],
    kin="delta_layer",
    declarations=[
        Dtype("dtype", "of qkv, z and the output"),
        Dtype("g_dtype", "of a", default="dtype"),
        Dtype("beta_dtype", "of b", default="dtype"),
        Dtype("weight_dtype", "of conv_weight", default="dtype"),
        Dtype("norm_dtype", "of norm_weight", default="weight_dtype"),
        Dtype("past_dtype", "of conv_state", default="dtype"),
        *recurrences.HEADS,
        recurrences.FEW_VALUE_HEADS,
        *recurrences.RATES,
        *recurrences.DECAYS,
        *recurrences.BOUND,
        convolution.WIDTH,
        serving.HISTORY,
        Flag("beta_activation", "of b", ("sigmoid", "twice_sigmoid")),
        Flag("activation", "of z", ("silu", "sigmoid")),
        *recurrences.REMEMBERS,
        *serving.AXES,
        # For samples. A smaller one magnifies a first token whose q · k cancels.
        Scalar("eps", 1e-3),
        DerivedSize("D", "2 * H * K + HV * V"),
        *serving.channels("0", "H * K", "2 * H * K"),
        *recurrences.properties(
            recurrences.DELTA_RULE,
            recurrences.MIXER,
            "has_g has_A_log has_dt_bias l2norm",
            optional=f"per_channel {serving.OPTIONAL}",
        ),
        *recurrences.never("has_conv_bias"),
        Input("qkv", "B T D"),
        Input("z", "B T HV V"),
        Input("g", "B T HV decays", "g_dtype", label="a"),
        Input("beta", "B T HV", "beta_dtype", aligned=False, label="b"),
        Input("conv_weight", "D W", "weight_dtype"),
        Input("A_log", "HV", "A_dtype", aligned=False),
        Input("dt_bias", "HV decays", "bias_dtype", aligned=False),
        Input("norm_weight", "V", "norm_dtype"),
        recurrences.PAST,
        *recurrences.SEQUENCES,
        *serving.tensors("B T HV V"),
        Switch("saving"),
        Output("y", "B T HV V", when="returns"),
        recurrences.FINAL,
        Output("unnormed", "B T HV V", "dtype", "saving", public=False),
        *tiling.chunks(swept=serving.SWEPT, pipeline=tiling.DELTA_PIPELINE),
        *norm.tiling("V"),
        Knob("FUSES_NORM", "True", (True, False)),
        Knob("TALL", "next_power_of_2(K)"),
        Knob("WIDE", "next_power_of_2(V)"),
        *serving.knobs("beta_activation == 'twice_sigmoid'"),
        # One program must hold a head's whole state, for the norm. It writes no final state.
        Knob("can_step", "cached or TALL * WIDE <= 32768 and not final_state"),
        Knob("MEMBERS", heads_at_once, (1, 2)),
        Knob("V_FIRST", "in_place and pool_stride_K == 1"),
        Knob("BAND_ROWS", "min(TALL, 64)"),
        Knob("STEP_WARPS", "max(2, MEMBERS * TALL * WIDE // 4096)", (4, 8, 16)),
        Knob(
            "sharable",
            "not generic and K == 128 and V == 128 and group >= 1 and group <= 2 "
            "and not (cached or has_fresh or batch_invariant) and history <= 4 and in_place and not packed and weight_dtype == dtype",
        ),
        Knob("SHARES_HEADS", "2 * sequences * HV <= processors", (True, False)),
    ],
)
BACKWARD = Backward(
    [*tiling.GRADIENTS, *convolution.GRADIENT_KNOBS, *norm.gradient_tiling("V")],
    saved={"unnormed": None},
    strided=["y"],
    slack=2,
)
