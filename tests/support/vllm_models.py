"""Random checkpoints that both vLLM and transformers load, in which the recurrent layers matter."""

import json

import safetensors.torch
import tiny_models
import torch

LINEAR, FULL = "linear_attention", "full_attention"
# One large head of attention makes vLLM's blocks short.
ATTENTION = dict(num_attention_heads=1, num_key_value_heads=1, head_dim=256)
CHANGES = {
    "qwen3_5": ATTENTION | dict(mamba_ssm_dtype="float32", mtp_num_hidden_layers=1),
    "qwen3_5_moe": dict(experts_implementation="eager"),  # which has float64
    "qwen3_next": dict(experts_implementation="eager"),
    "olmo_hybrid": dict(linear_allow_neg_eigval=True),
    # vLLM has no Triton kernels for its attention, and one epsilon for its gated norm.
    "kimi_linear": dict(layer_types=[LINEAR] * 2, rms_norm_eps=1e-5),
    "nemotron_h": ATTENTION,
    "falcon_h1": dict(mamba_norm_before_gate=False),  # vLLM has no other order
}


def saved(folder, name, **changes):
    """The model of transformers, in bf16. `folder` gets it as vLLM reads it."""
    model = tiny_models.stock(name, **CHANGES.get(name, {}) | changes).bfloat16()
    for key, it in model.named_parameters():
        if "expert" in key and "down_proj" in key:
            it.data.zero_()
        elif key.endswith("self_attn.o_proj.weight") and name != "kimi_linear":
            it.data /= (
                64  # a random softmax is sharp, and would bring most of the error
            )
        elif key.endswith("A_log"):
            it.data -= 2  # a state outlasts a block
    model.save_pretrained(folder)
    if name in PUBLISHED_FORMS:
        rewrite(folder, PUBLISHED_FORMS[name])
    return model


def rewrite(folder, change):
    """`change` takes the config's values and the weights, and gives new ones."""
    values = json.loads((folder / "config.json").read_text())
    values, weights = change(
        values, safetensors.torch.load_file(folder / "model.safetensors")
    )
    (folder / "config.json").write_text(json.dumps(values))
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def with_drafter(values, weights):
    """Its MTP layer is a copy of its last one."""
    last, size = f"layers.{values['num_hidden_layers'] - 1}.", values["hidden_size"]
    own = {
        "layers.0." + key.partition(last)[2]: it.clone()
        for key, it in weights.items()
        if last in key
    }
    own["fc.weight"] = torch.randn(size, 2 * size).bfloat16() / size**0.5
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        own[f"{norm}.weight"] = torch.zeros(size).bfloat16()
    return values, weights | {f"mtp.{key}": it for key, it in own.items()}


def with_vision(folder):
    """Makes the checkpoint that of Qwen3.5's published class, whose tower vLLM can leave out."""

    def wrapped(values, weights):
        vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1)
        outer = dict(
            model_type="qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"]
        )
        renamed = {
            key.replace("model.", "model.language_model."): it
            for key, it in weights.items()
        }
        return outer | dict(text_config=values, vision_config=vision), renamed

    rewrite(folder, wrapped)


def olmo(values, weights):
    def renamed(key):
        key = key.replace("attention_layer_norm", "input_layernorm")
        return key.replace("feedforward_layer_norm", "post_attention_layernorm")

    renamed_weights = {renamed(key): it for key, it in weights.items()}
    convolutions = [it for it in renamed_weights if it.endswith("q_conv1d.weight")]
    keys = values["linear_num_key_heads"] * values["linear_key_head_dim"]
    for key in convolutions:  # transformers saves them in thirds
        names = [key.replace("q_conv1d", f"{it}_conv1d") for it in "qkv"]
        whole = torch.cat([renamed_weights[it] for it in names])
        parts = whole.tensor_split([keys, 2 * keys])
        renamed_weights |= {n: it.clone() for n, it in zip(names, parts, strict=True)}
    return values, renamed_weights


def kimi(values, weights):
    layers = {"kda_layers": [1, 2], "full_attn_layers": [], "short_conv_kernel_size": 4}
    heads = {
        "num_heads": values["linear_num_heads"],
        "head_dim": values["linear_head_dim"],
    }
    values |= {"linear_attn_config": layers | heads, "first_k_dense_replace": 2}
    return values, {
        k.replace("block_sparse_moe", "mlp"): it for k, it in weights.items()
    }


PUBLISHED_FORMS = {"qwen3_5": with_drafter, "olmo_hybrid": olmo, "kimi_linear": kimi}
