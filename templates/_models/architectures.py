"""One description of each model of transformers, for `accelerate` and `kernfit init --model`."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Architecture(NamedTuple):
    layer: str  # the class of its recurrent layers
    models: str  # the classes that hold them and take a batch of tokens
    form: str  # the module here, and maybe its function, that does what those layers do
    keys: str  # how its `config.json` names their sizes
    defaults: Mapping[str, Any] = {}  # where they are not the usual ones of those keys
    drops: Mapping[str, str] = (
        {}
    )  # the classes that keep their keywords from these children


def _like_qwen(prefix: str, model: str, **defaults: Any) -> Architecture:
    layer = f"{prefix}GatedDeltaNet"
    return Architecture(layer, prefix + model, "delta.qwen3_5", "qwen", defaults)


def _like_lfm(prefix: str, **defaults: Any) -> Architecture:
    layer, model = f"{prefix}ShortConv", f"{prefix}Model"
    return Architecture(layer, model, "short_conv.lfm2", "lfm", defaults)


def _like_mamba(prefix: str, form: str) -> Architecture:
    drops = {"ForCausalLM": "backbone", "Model": "layers", "Block": "mixer"}
    drops = {prefix + name: it for name, it in drops.items()}
    return Architecture(f"{prefix}Mixer", f"{prefix}Model", form, "mamba", {}, drops)


# By `model_type`.
ARCHITECTURES = {
    "qwen3_next": Architecture(
        "Qwen3NextGatedDeltaNet", "Qwen3NextModel", "delta.qwen3_next", "qwen"
    ),
    "qwen3_5": _like_qwen("Qwen3_5", "TextModel"),
    "qwen3_5_moe": _like_qwen("Qwen3_5Moe", "TextModel"),
    "qwen4": _like_qwen("Qwen4Text", "Model"),
    "qwen4_moe": _like_qwen("Qwen4MoeText", "Model"),
    "qwen4_exp": _like_qwen("Qwen4ExpText", "Model"),
    "lara_mini": _like_qwen(
        "LaraMini", "Model", linear_num_key_heads=8, linear_num_value_heads=16
    ),
    "olmo_hybrid": Architecture(
        "OlmoHybridGatedDeltaNet", "OlmoHybridModel", "delta.olmo", "olmo"
    ),
    "kimi_linear": Architecture(
        "KimiLinearDeltaAttention", "KimiLinearModel", "delta.kimi", "kimi"
    ),
    "glm5_next": Architecture(
        "Glm5NextTextLinearAttention", "Glm5NextTextModel", "delta.kimi", "glm"
    ),
    "bailing_hybrid": Architecture(
        "BailingHybridDeltaAttention", "BailingHybridModel", "delta.bailing", "bailing"
    ),
    "mamba2": Architecture("Mamba2Mixer", "Mamba2Model", "mamba.mamba2", "mamba2"),
    "nemotron_h": Architecture(
        "NemotronHMamba2Mixer", "NemotronHModel", "mamba.mamba2", "nemotron"
    ),
    "granitemoehybrid": Architecture(
        "GraniteMoeHybridMambaLayer", "GraniteMoeHybridModel", "mamba.mamba2", "granite"
    ),
    "bamba": Architecture("BambaMixer", "BambaModel", "mamba.mamba2", "granite"),
    "zamba2": Architecture("Zamba2MambaMixer", "Zamba2Model", "mamba.mamba2", "zamba2"),
    "falcon_h1": Architecture(
        "FalconH1Mixer", "FalconH1Model", "mamba.falcon", "falcon"
    ),
    "lfm2": _like_lfm("Lfm2"),
    "lfm2_moe": _like_lfm("Lfm2Moe", hidden_size=2048),
    "lfm3": _like_lfm("Lfm3", hidden_size=2048, conv_L_cache=7),
    "liquid_codec": Architecture(
        "LiquidCodecShortConv",
        "",
        "short_conv.lfm2",
        "codec",
        {"hidden_size": 512, "conv_L_cache": 7},
    ),
    "inkling": Architecture(
        *("InklingShortConvolution", "InklingTextModel InklingModel"),
        *("short_conv.inkling", "inkling"),
        drops={
            "InklingAttention": "k_sconv v_sconv",
            "InklingDecoderLayer": "attn_sconv mlp_sconv",
        },
    ),
    "minimax": Architecture(
        "MiniMaxLightningAttention", "MiniMaxModel", "lightning", "minimax"
    ),
    "mamba": _like_mamba("Mamba", "mamba1.mamba"),
    "falcon_mamba": _like_mamba("FalconMamba", "mamba1.normed"),
    "jamba": Architecture(
        *("JambaMambaMixer", "JambaModel", "mamba1.normed", "jamba"),
        drops={"JambaMambaDecoderLayer": "mamba"},
    ),
    "zamba": Architecture("ZambaMambaMixer", "ZambaModel", "mamba1.zamba", "zamba"),
    "recurrent_gemma": Architecture(
        "RecurrentGemmaRecurrentBlock", "RecurrentGemmaModel", "rg_lru", "griffin"
    ),
}

# Recurrent layers that no module here serves, and what they compute.
UNSERVED = {
    "RwkvSelfAttention": "RWKV's recurrence",
    "xLSTMLayer": "xLSTM's recurrence",
    "Qwen4MoeTextPLELayer": "a dilated convolution",
    "Qwen4ExpTextPLELayer": "a dilated convolution",
}
