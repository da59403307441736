"""All that lies between the projections of a Mamba-2 layer. C is q, B is k and x is v."""

from kernfit.spec import (
    Backward,
    DerivedSize,
    Dtype,
    Family,
    Flag,
    Input,
    Knob,
    Output,
    Rule,
    Scalar,
    Size,
)
from kernfit.templates._declarations import recurrences, serving, tiling
from kernfit.templates.causal_conv1d import family as convolution
from kernfit.templates.gated_rms_norm import family as norm

FAMILY = Family(
    doc="convolution, SiLU, Mamba-2's scan and gated norm",
    independent=[recurrences.BATCH],
    tolerance=recurrences.TOLERANCE,
    relaxed=recurrences.RELAXED,
    peripheral=[
        *"W dt_dtype skip_dtype weight_dtype norm_dtype A_dtype bias_dtype offsets".split(),
        *serving.PERIPHERAL,
    ],
    declarations=[
        Dtype("dtype", "of xBC, z and the output"),
        Dtype("dt_dtype", "of dt", default="dtype"),
        Dtype("skip_dtype", "of D", default="float32"),
        Dtype("weight_dtype", "of conv_weight and conv_bias", default="dtype"),
        Dtype("norm_dtype", "of norm_weight", default="weight_dtype"),
        Dtype("past_dtype", "of conv_state", default="dtype"),
        *recurrences.HEADS,
        *recurrences.RATES,
        *recurrences.STEPS,
        convolution.WIDTH,
        serving.HISTORY,
        Size(
            "norm_groups", "of channels, each with its norm", samples=(2, 1), typical=1
        ),
        Flag("has_conv_bias", "conv_bias is given", (True, False)),
        Flag("gate_first", "the gate comes before the norm", (True, False)),
        Flag("A_is_log", "the rate is -exp(A)"),
        Rule(
            "not (labelled and (in_place or final_state))",
            "seq_idx is given with a state; expected cu_seqlens for that",
        ),
        *recurrences.REMEMBERS,
        *serving.AXES,
        # For samples. A tiny one lets the norm magnify a token whose terms cancel.
        Scalar("eps", 1.0),
        Rule(
            "norm_groups > 0 and HV * V % norm_groups == 0",
            "norm_groups is {norm_groups}; expected a divisor of {HV} heads of {V} channels",
        ),
        DerivedSize("D", "HV * V + 2 * H * K"),
        DerivedSize("channels", "HV * V"),
        DerivedSize("width", "HV * V // max(1, norm_groups)"),
        DerivedSize("decays", "1"),
        *serving.channels("HV * V + H * K", "HV * V", "0"),
        *recurrences.properties(
            recurrences.SSD,
            recurrences.MIXER,
            "has_dt_bias has_skip dt_softplus",
            optional=f"labelled {serving.OPTIONAL}",
        ),
        Input("qkv", "B T D", label="xBC"),
        Input("z", "B T norm_groups width"),
        Input("dt", "B T HV", "dt_dtype", aligned=False),
        Input("conv_weight", "D W", "weight_dtype"),
        Input("conv_bias", "D", "weight_dtype", "has_conv_bias"),
        Input("A", "HV", "A_dtype", aligned=False),
        Input("skip", "HV V", "skip_dtype", None, {"per_head": "HV"}, False, "D"),
        Input("dt_bias", "HV", "bias_dtype", aligned=False),
        Input("norm_weight", "channels", "norm_dtype"),
        recurrences.PAST,
        recurrences.LABELS,
        *recurrences.SEQUENCES,
        *serving.tensors("B T norm_groups width"),
        Output("y", "B T norm_groups width", when="returns"),
        recurrences.FINAL,
        *tiling.chunks(swept=serving.SWEPT, pipeline=tiling.SSD_PIPELINE),
        *tiling.STEP,
        Knob("COPIES", "max(1, 32 * STEP_WARPS // STRIP)"),
        *serving.knobs(),
        *norm.tiling("width"),
    ],
)
BACKWARD = Backward(
    [*tiling.GRADIENTS, *convolution.GRADIENT_KNOBS, *norm.gradient_tiling("width")],
    slack=2,
)
