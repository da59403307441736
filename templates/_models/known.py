"""The classes that `accelerate` knows, and the module here that serves each."""

STOCK = "_kernfit_stock"  # an accelerated class's attribute: the class it stands in for

# The first and last minor release whose layers these modules have been checked against.
RELEASES = {"transformers": ((5, 17), (5, 27)), "fla": ((0, 6), (0, 6))}

_TRANSFORMERS = {
    ("qwen3_next", "Qwen3NextGatedDeltaNet"): "delta",
    ("qwen3_5", "Qwen3_5GatedDeltaNet"): "delta",
    ("qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet"): "delta",
    ("olmo_hybrid", "OlmoHybridGatedDeltaNet"): "delta",
    ("kimi_linear", "KimiLinearDeltaAttention"): "delta",
    ("mamba2", "Mamba2Mixer"): "mamba",
    ("nemotron_h", "NemotronHMamba2Mixer"): "mamba",
    ("granitemoehybrid", "GraniteMoeHybridMambaLayer"): "mamba",
    ("falcon_h1", "FalconH1Mixer"): "mamba",
    ("lfm2", "Lfm2ShortConv"): "short_conv",
}
SERVED_BY = {
    f"transformers.models.{model}.modeling_{model}.{name}": module
    for (model, name), module in _TRANSFORMERS.items()
} | {
    "fla.layers.gated_deltanet.GatedDeltaNet": "fla_delta",
    "fla.layers.kda.KimiDeltaAttention": "fla_delta",
    "fla.layers.delta_net.DeltaNet": "fla_delta",
    "fla.layers.gla.GatedLinearAttention": "fla_attention",
    "fla.layers.simple_gla.SimpleGatedLinearAttention": "fla_attention",
    "fla.layers.multiscale_retention.MultiScaleRetention": "fla_attention",
    "fla.modules.causal_conv1d.ops.ShortConvolution": "fla_parts",
    "fla.modules.norm.fused_norm_gate.FusedRMSNormGated": "fla_parts",
}

# These do not pass a packed batch's bounds on to this child, up to this release.
DROPS_BOUNDS = {
    "transformers.models.mamba2.modeling_mamba2.Mamba2ForCausalLM": (
        "backbone",
        (5, 24),
    ),
    "transformers.models.lfm2.modeling_lfm2.Lfm2DecoderLayer": ("conv", (5, 21)),
}
