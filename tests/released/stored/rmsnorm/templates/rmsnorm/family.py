"""RMSNorm over the last dimension, of `x` or of `x + residual`."""

from kernfit.spec import Dtype, Family, Flag, Input, Knob, Output, Scalar, Size

FAMILY = Family(
    doc="weight * h / sqrt(mean(h * h) + eps), where h = x + residual",
    tolerance={"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3},
    declarations=[
        Dtype("dtype", "of all tensors"),
        Size("rows", "tokens", samples=(3, 1), typical=8192, varies=True),
        Size("cols", "features", samples=(100, 7), typical=4096, maximum=32768),
        Flag("has_residual", "a residual is given"),
        Input("x", "rows cols"),
        Input("weight", "cols"),
        Input("residual", "rows cols", when="has_residual"),
        Scalar("eps", 1e-6),
        Output("y", "rows cols"),
        Knob("BLOCK", "next_power_of_2(cols)"),
        Knob("WARPS", "max(1, min(16, BLOCK // 512))", (1, 2, 4, 8, 16)),
    ],
)
