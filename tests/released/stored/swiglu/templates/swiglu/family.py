from kernfit.spec import Backward, Dtype, Family, Flag, Input, Knob, Output, Size

BLOCK = Knob("BLOCK", "min(1024, next_power_of_2(cols))", (256, 1024, 4096))

FAMILY = Family(
    doc="activation(gate) * up",
    tolerance={"float32": 1e-5, "bfloat16": 4e-3},
    declarations=[
        Dtype("dtype", "of all tensors", ("float32", "bfloat16")),
        Size("rows", "tokens", samples=(3, 1), varies=True),
        Size("cols", "features", samples=(70, 5)),
        Flag("activation", "of the gate", ("silu", "relu")),
        Input("gate", "rows cols"),
        Input("up", "rows cols"),
        Output("y", "rows cols"),
        BLOCK,
    ],
)
BACKWARD = Backward([BLOCK])
