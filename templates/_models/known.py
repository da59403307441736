"""The classes that `accelerate` knows, and the module here that serves each."""

STOCK = "_kernfit_stock"  # an accelerated class's attribute: the class it stands in for

# The first and last minor release whose layers these modules have been checked against.
RELEASES = {"transformers": ((5, 17), (5, 27)), "fla": ((0, 6), (0, 6))}

# A model's layer, the module here that serves it, and the model that holds such layers.
_TRANSFORMERS = {
    "qwen3_next": ("Qwen3NextGatedDeltaNet", "delta", "Qwen3NextModel"),
    "qwen3_5": ("Qwen3_5GatedDeltaNet", "delta", "Qwen3_5TextModel"),
    "qwen3_5_moe": ("Qwen3_5MoeGatedDeltaNet", "delta", "Qwen3_5MoeTextModel"),
    "olmo_hybrid": ("OlmoHybridGatedDeltaNet", "delta", "OlmoHybridModel"),
    "kimi_linear": ("KimiLinearDeltaAttention", "delta", "KimiLinearModel"),
    "mamba2": ("Mamba2Mixer", "mamba", "Mamba2Model"),
    "nemotron_h": ("NemotronHMamba2Mixer", "mamba", "NemotronHModel"),
    "granitemoehybrid": (
        "GraniteMoeHybridMambaLayer",
        "mamba",
        "GraniteMoeHybridModel",
    ),
    "falcon_h1": ("FalconH1Mixer", "mamba", "FalconH1Model"),
    "lfm2": ("Lfm2ShortConv", "short_conv", "Lfm2Model"),
}
BACKBONES = {
    f"transformers.models.{model}.modeling_{model}.{name}": "backbones"
    for model, (_, _, name) in _TRANSFORMERS.items()
} | {"fla.models.modeling_utils.FLAModel": "fla_backbones"}
SERVED_BY = BACKBONES | {
    f"transformers.models.{model}.modeling_{model}.{name}": module
    for model, (name, module, _) in _TRANSFORMERS.items()
}
SERVED_BY |= {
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
