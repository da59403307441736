from kernfit.spec import DerivedSize, Dtype, Family, Input, Knob, Output, Rule, Size

FAMILY = Family(
    doc="G @ w + w @ G, where G sums x.T @ x over sequences, each times its number",
    tolerance={"float32": 1e-4, "float16": 2e-3},
    declarations=[
        Dtype("dtype", "of x, w and y", ("float32", "float16")),
        Dtype("offsets", "of cu_seqlens", ("int32",)),
        Size("T", "rows", samples=(45, 9), varies=True),
        Size("D", "features", choices=(16,)),
        Size("edges", "length of cu_seqlens", samples=(5, 2), varies=True),
        Rule("edges > 0", "cu_seqlens is empty"),
        DerivedSize("sequences", "edges - 1"),
        Input("x", "T D"),
        Input("w", "D D2"),
        Input("cu_seqlens", "edges", "offsets", aligned=False),
        Output("y", "D D2"),
        Size("D2", "features again", choices=(16,)),
        Knob("work", "dtype"),
        Knob("PRECISION", "'split' if dtype == float32 else None"),
    ],
)
