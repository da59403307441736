"""What a call can be, and what can be tuned. `kernfit list --axes` shows the result."""

from kernfit.spec import Dtype, Family, Flag, Input, Knob, Output, Scalar, Size

FAMILY = Family(
    doc="y = scale * x * weight + bias",
    # The relative error that `kernfit verify` allows, by the result's dtype.
    tolerance={"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3},
    # The sizes along which DTensors may stay sharded.
    independent=["rows", "cols"],
    declarations=[
        # Axes: what a variant can fix.
        Dtype("dtype", "of all tensors"),
        Size("rows", "tokens", samples=(3, 1), typical=4096, varies=True),
        Size("cols", "features", samples=(300, 7), typical=4096),
        Flag("has_bias", "a bias is given"),
        # The arguments, and the result.
        Input("x", "rows cols"),
        Input("weight", "cols"),
        Input("bias", "cols", when="has_bias"),
        Scalar("scale", 1.0),
        Output("y", "rows cols"),
        # Knobs: a heuristic, and the values that `kernfit tune` tries.
        Knob("BLOCK", "min(1024, next_power_of_2(cols))", (128, 256, 1024, 4096)),
        Knob("WARPS", "4", (1, 2, 4, 8)),
    ],
)
