"""Configs of tiny models, each with two recurrent layers."""

COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 62,
    "eos_token_id": 63,
}
QWEN = COMMON | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 16,
    "hidden_act": "silu",
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000,
        "partial_rotary_factor": 0.5,
    },
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
MAMBA = {
    "mamba_n_heads": 2,
    "mamba_d_head": 16,
    "mamba_d_state": 24,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_expand": 1,
    "mamba_chunk_size": 32,
}
LLAMA = COMMON | {"num_hidden_layers": 1, "head_dim": 16}


def named(architecture, model_type, keys):
    return keys | {"architectures": [architecture], "model_type": model_type}


def with_vision(architecture, model_type, text):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    parts = {
        "text_config": text | {"model_type": f"{model_type}_text"},
        "vision_config": sizes
        | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": []},
    }
    return named(f"{architecture}ForConditionalGeneration", model_type, parts)


CONFIGS = {
    "qwen3_5": named(
        "Qwen3_5ForCausalLM", "qwen3_5_text", QWEN | {"mtp_num_hidden_layers": 1}
    ),
    "qwen3_5_moe": named("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", QWEN | EXPERTS),
    "qwen3_5_vision": with_vision("Qwen3_5", "qwen3_5", QWEN),
    "qwen3_5_moe_vision": with_vision("Qwen3_5Moe", "qwen3_5_moe", QWEN | EXPERTS),
    "qwen3_next": named(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        QWEN
        | EXPERTS
        | {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "kimi": named(
        "KimiLinearForCausalLM",
        "kimi_linear",
        COMMON
        | {
            "num_hidden_layers": 3,
            "kv_lora_rank": 16,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 16,
            "v_head_dim": 16,
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [1, 3],
                "full_attn_layers": [2],
                "num_heads": 2,
                "head_dim": 32,
                "short_conv_kernel_size": 4,
            },
        },
    ),
    "nemotron": named(
        "NemotronHForCausalLM",
        "nemotron_h",
        COMMON
        | {
            "num_hidden_layers": 3,
            "hybrid_override_pattern": "M*M",
            "mtp_hybrid_override_pattern": "*",
            "num_nextn_predict_layers": 1,
            "head_dim": 16,
            "mamba_num_heads": 2,
            "mamba_head_dim": 16,
            "ssm_state_size": 24,
            "n_groups": 1,
            "mamba_n_groups": 1,
            "conv_kernel": 4,
            "chunk_size": 32,
            "mamba_chunk_size": 32,
        },
    ),
    "granite": named(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        COMMON
        | MAMBA
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "num_local_experts": 0,
            "shared_intermediate_size": 32,
            "position_embedding_type": "nope",
        },
    ),
    "falcon": named(
        "FalconH1ForCausalLM",
        "falcon_h1",
        COMMON
        | MAMBA
        | {
            "num_hidden_layers": 2,
            "head_dim": 16,
            "mamba_d_ssm": 32,
            "mamba_rms_norm": True,
            "ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 2.0],
        },
    ),
    # To draft with, and with no recurrent layer.
    "llama": named("LlamaForCausalLM", "llama", LLAMA),
    "eagle3": named(
        "LlamaForCausalLMEagle3",
        "llama",
        LLAMA
        | {
            "draft_vocab_size": 64,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
        },
    ),
    "mamba2": named(
        "Mamba2ForCausalLM",
        "mamba2",
        COMMON
        | {
            "num_hidden_layers": 2,
            "num_heads": 2,
            "head_dim": 16,
            "state_size": 24,
            "n_groups": 1,
            "expand": 1,
            "conv_kernel": 4,
            "chunk_size": 32,
            "rms_norm": True,
        },
    ),
}

# The recurrent layers of Qwen3.5 4B, Qwen3-Next 80B, Kimi Linear 48B and Nemotron-H 8B.
_HEADS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_KDA = CONFIGS["kimi"]["linear_attn_config"] | {"num_heads": 32, "head_dim": 128}
PUBLISHED = {
    "qwen3_5": _HEADS,
    "qwen3_next": _HEADS,
    "kimi": {"linear_attn_config": _KDA},
    "nemotron": {
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "mamba_n_groups": 8,
    },
}
