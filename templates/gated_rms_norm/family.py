"""An RMS norm with a gate, before or after it."""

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
    Size,
)


def tiling(width: str, warps: int | str = 4, elements: int | str = 4096) -> list[Knob]:
    """For rows of `width`. A program holds about so many `elements`, or else one row."""
    return [
        Knob("BLOCK", f"min(8192, next_power_of_2({width}))"),
        Knob("PIECES", f"max(1, cdiv({width}, BLOCK))"),
        Knob(
            "ROWS",
            f"max(1, min(64, ({elements}) // BLOCK))",
            (1, 2, 4, 8, 16, 32, 64),
        ),
        Knob(
            "NORM_WARPS",
            f"({warps}) * (1 if BLOCK <= 4096 else 2)",
            (2, 4, 8, 16),
        ),
    ]


def gradient_tiling(
    width: str, warps: int | str = 8, elements: int | str = 4096
) -> list[Knob]:
    return [
        *tiling(width, warps, elements),
        Knob("NORM_WAVES", "16 // NORM_WARPS", (1, 2, 4, 8)),
        Knob("NORM_STAGES", "2", (1, 2, 3, 4)),
    ]


FAMILY = Family(
    doc="(x / rms(x) * weight + bias) * activation(z), or the norm of x * activation(z)",
    independent=["outer", "inner", "groups channels"],
    tolerance={"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3},
    kin="delta_layer",
    declarations=[
        Dtype("dtype", "of x and the result"),
        Dtype("z_dtype", "of z", default="dtype"),
        Dtype("weight_dtype", "of the weight", default="dtype"),
        Dtype("bias_dtype", "of the bias", default="weight_dtype"),
        Size(
            "outer",
            "all but the last two dimensions",
            samples=(9, 40, 1),
            typical=8192,
            varies=True,
        ),
        Size(
            "inner",
            "the dimension before the last",
            samples=(2, 1),
            typical=32,
            varies=True,
        ),
        Size(
            "groups",
            "of channels, each with its norm",
            default=1,
            samples=(1, 2),
            typical=1,
        ),
        Size("width", "channels of a group", samples=(70, 5, 8300), typical=128),
        Flag("activation", "of the gate", ("silu", "sigmoid")),
        Flag("gate_first", "the gate comes before the norm"),
        Flag("has_weight", "a weight is given", (True, False)),
        Flag("has_bias", "a bias is given"),
        Scalar("eps", 1e-6),
        DerivedSize("channels", "groups * width"),
        Input("x", "outer inner groups width"),
        Input("z", "outer inner groups width", "z_dtype"),
        Input("weight", "channels", "weight_dtype", "has_weight"),
        Input("bias", "channels", "bias_dtype", "has_bias"),
        Output("y", "outer inner groups width"),
        *tiling("width", elements="1024 if generic else 4096"),
    ],
)
BACKWARD = Backward(
    gradient_tiling(
        "width",
        "4 if generic and BLOCK >= 256 and BLOCK <= 512 else 8",
        "2048 if generic and BLOCK == 256 else 4096",
    ),
    slack=2,
)
