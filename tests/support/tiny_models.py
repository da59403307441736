"""Tiny random models of each architecture, and transformers' own PyTorch path for them."""

import copy
import functools
import inspect
import sys

import pytest
import torch
import transformers
from conftest import DEVICE

import kernfit
from kernfit.kernels._shared.dispatch.dispatcher import Dispatcher
from kernfit.kernels._shared.supported import release

RELEASE = release(transformers.__version__)
# Early releases keep no recurrent states to go back to, and so verify no drafts.
ROLLS_BACK = hasattr(transformers.Cache, "get_recurrent_states_to_keep")
VOCABULARY = 50
COMMON = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2)
COMMON |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=None)
# A head whose output nearly cancels is not blown up by its norm, with its rounding errors.
COMMON |= dict(rms_norm_eps=1e-2, layer_norm_epsilon=1e-2)
ATTENTION = dict(num_attention_heads=2, num_key_value_heads=2, intermediate_size=32)
HYBRID = ATTENTION | dict(layer_types=["linear_attention", "full_attention"])
DELTA = HYBRID | dict(linear_num_key_heads=1, linear_num_value_heads=2)
DELTA |= dict(linear_key_head_dim=16, linear_value_head_dim=24)
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16)
QWEN_MOE = DELTA | EXPERTS | dict(head_dim=16, shared_expert_intermediate_size=16)
MAMBA = dict(mamba_n_heads=2, mamba_d_head=32, mamba_d_state=16, mamba_n_groups=2)
MAMBA |= dict(mamba_chunk_size=8)
FALCON = ATTENTION | MAMBA | dict(mamba_d_ssm=64, num_hidden_layers=1)
FALCON |= dict(ssm_in_multiplier=0.7, ssm_multipliers=[0.9, 1.1, 0.8, 1.2, 0.6])
LFM = ATTENTION | dict(layer_types=["conv", "full_attention"])

ARCHITECTURES = {
    "qwen3_5": ("Qwen3_5TextConfig", DELTA | dict(head_dim=16)),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", QWEN_MOE),
    "qwen3_next": ("Qwen3NextConfig", QWEN_MOE | dict(linear_num_key_heads=2)),
    "olmo_hybrid": ("OlmoHybridConfig", DELTA),
    "kimi_linear": (
        "KimiLinearConfig",
        HYBRID
        | dict(linear_head_dim=16, linear_num_heads=2, mlp_layer_types=["dense"] * 2)
        | dict(kv_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8),
    ),
    "mamba2": (
        "Mamba2Config",
        dict(num_heads=2, head_dim=32, state_size=16, n_groups=2, chunk_size=8)
        | dict(num_hidden_layers=1),
    ),
    "nemotron_h": (
        "NemotronHConfig",
        ATTENTION
        | dict(layers_block_type=["linear_attention", "full_attention"], head_dim=16)
        | dict(mamba_num_heads=2, mamba_head_dim=16, ssm_state_size=16, n_groups=2)
        | dict(chunk_size=8),
    ),
    "granitemoehybrid": (
        "GraniteMoeHybridConfig",
        HYBRID
        | MAMBA
        | dict(mamba_n_groups=1, mamba_conv_bias=False, mamba_proj_bias=True)
        | dict(num_local_experts=0, shared_intermediate_size=16),
    ),
    "falcon_h1": ("FalconH1Config", FALCON | dict(mamba_rms_norm=True)),
    "falcon_h1_no_norm": ("FalconH1Config", FALCON | dict(mamba_rms_norm=False)),
    "lfm2": ("Lfm2Config", LFM | dict(conv_bias=True)),
}
SLIDING = dict(sliding_window=3, head_dim=16, num_hidden_layers=3)
# The indexer keeps every key, as rounding would change its choice among them.
QWEN4 = dict(hc_count=2, hc_lowrank=8, indexer_n_heads=2, indexer_kv_heads=1)
QWEN4 |= dict(indexer_head_dim=16, indexer_budget=16, indexer_compress_ratio=2)
LATENT = HYBRID | dict(mlp_layer_types=["dense"] * 2, kv_lora_rank=8, q_lora_rank=8)
LATENT |= dict(qk_nope_head_dim=8, v_head_dim=8)
# These have the recurrent layer of one above.
KIN = {
    "qwen4": (
        "Qwen4TextConfig",
        DELTA | QWEN4 | dict(head_dim=16, output_gate_type="sigmoid"),
    ),
    "qwen4_moe": ("Qwen4MoeTextConfig", QWEN_MOE | QWEN4),
    "qwen4_exp": ("Qwen4ExpTextConfig", QWEN_MOE | QWEN4),
    "lara_mini": (
        "LaraMiniConfig",
        QWEN_MOE
        | SLIDING
        | dict(layer_types=[*HYBRID["layer_types"], "sliding_attention"]),
    ),
    "glm5_next": (
        "Glm5NextTextConfig",
        LATENT
        | dict(linear_head_dim=16, linear_num_heads=1, hc_mult=2, hc_sinkhorn_iters=2)
        | dict(index_topk=16, index_head_dim=8, index_n_heads=2, index_kpool=2),
    ),
    "bailing_hybrid": (
        "BailingHybridConfig",
        LATENT | dict(head_dim=16, qk_rope_head_dim=8, kda_lower_bound=-1.0),
    ),
    "bamba": (
        "BambaConfig",
        ATTENTION
        | MAMBA
        | dict(attn_layer_indices=[1], mamba_n_heads=8, mamba_d_head=8),
    ),
    "zamba2": (
        "Zamba2Config",
        ATTENTION
        | dict(layers_block_type=["hybrid"], num_hidden_layers=1)
        | dict(n_mamba_heads=2, mamba_d_state=16, chunk_size=8),
    ),
    "lfm2_moe": ("Lfm2MoeConfig", LFM | EXPERTS | dict(num_dense_layers=1)),
    "lfm3": (
        "Lfm3Config",
        LFM | SLIDING | dict(layer_types=[*LFM["layer_types"], "sliding_attention"]),
    ),
}
ABSENT = {name for name, it in KIN.items() if not hasattr(transformers, it[0])}
KIN_HERE = {name: it for name, it in KIN.items() if name not in ABSENT}
# In an early release the others pass only by the probe, and their attention takes no packed row.
if not hasattr(transformers, "Qwen4TextConfig"):
    KIN = {it: KIN[it] for it in ("bamba", "zamba2", "lfm2_moe")}
MAMBA1 = dict(hidden_size=8, num_hidden_layers=1, state_size=4, time_step_rank=3)
JAMBA = ATTENTION | dict(hidden_size=8, mamba_d_state=4, mamba_dt_rank=3)
# No mixer holds these layers: they run as separate operations.
UNFUSED = {
    "minimax": (
        "MiniMaxConfig",
        HYBRID | dict(head_dim=16, block_size=4, num_local_experts=2),
    ),
    "inkling": (
        "InklingTextConfig",
        ATTENTION
        | dict(layer_types=["hybrid_sliding", "hybrid"], mlp_layer_types=["dense"] * 2)
        | dict(head_dim=8, swa_head_dim=8, swa_num_attention_heads=2, d_rel=4)
        | dict(swa_num_key_value_heads=1, sliding_window_size=4, rel_extent=6),
    ),
    "mamba": ("MambaConfig", MAMBA1 | dict(use_bias=True)),
    "falcon_mamba": ("FalconMambaConfig", MAMBA1 | dict(use_conv_bias=False)),
    "jamba": (
        "JambaConfig",
        JAMBA | dict(attn_layer_period=2, attn_layer_offset=1, num_experts=1),
    ),
    "zamba": (
        "ZambaConfig",
        JAMBA | dict(layers_block_type=["hybrid"] * 2),
    ),
    "recurrent_gemma": (
        "RecurrentGemmaConfig",
        ATTENTION
        | dict(block_types=["recurrent", "attention"], hidden_size=16, lru_width=24)
        | dict(attention_window_size=16),
    ),
}
# Before this release RecurrentGemma takes no dict of masks, and so fails the probe.
if RELEASE < (5, 23):
    del UNFUSED["recurrent_gemma"]
    ABSENT.add("recurrent_gemma")
EVERY = ARCHITECTURES | KIN | UNFUSED
KINDS = ["qwen3_5", "mamba2", "lfm2"]  # one for each module that serves them


def config_of(name, **changes):
    if name in ABSENT:
        pytest.skip(f"{name} needs a later transformers")
    cls, settings = EVERY.get(name) or KIN_HERE[name]
    return getattr(transformers, cls)(**copy.deepcopy(COMMON | settings | changes))


def language_model(config):
    if config.model_type != "glm5_next_text":
        return transformers.AutoModelForCausalLM.from_config(config)
    # It comes only with a vision model.
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1)
    vision |= dict(out_hidden_size=8, projection_intermediate_size=8)
    whole = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(whole)


def stock(name, **changes):
    """With weights large and uneven enough for each to matter."""
    torch.manual_seed(0)
    model = language_model(config_of(name, **changes))
    for key, it in model.named_parameters():
        if "norm" in key or key.endswith(".D"):
            it.data.uniform_(0.5, 1.5)
        elif key.endswith("A_log"):
            it.data.uniform_(-3, 0)
        else:
            it.data.normal_(0, 0.2 if it.ndim == 2 else 0.5)
    use_pytorch_path(type(model).__module__)
    return model.to(DEVICE).eval()


@functools.cache
def use_pytorch_path(module):
    """transformers binds other libraries' kernels if they are installed."""
    scope = vars(sys.modules[module])
    for name, it in list(scope.items()):
        words = "delta conv1d mamba2_ mamba_selective mamba_inner".split()
        if not any(word in name for word in words):
            continue
        if inspect.isfunction(it):
            scope[name] = inspect.unwrap(it)
        elif isinstance(it, torch.nn.Module):  # as `kernels` makes of a function
            forward = type(it).forward
            cell = forward.__closure__[forward.__code__.co_freevars.index("func")]
            cell.cell_contents = inspect.unwrap(cell.cell_contents)


def pair(name, **changes):
    model = stock(name, **changes)
    return model, kernfit.accelerate(copy.deepcopy(model))


def tokens(*shape, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, shape, generator=generator).to(DEVICE)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def positions_of(lengths):
    return tensor([[t for length in lengths for t in range(length)]])


def alone(model, ids, lengths):
    """The logits that each sequence of one packed row has by itself."""
    parts = ids.split(lengths, 1)
    return torch.cat([model(it, use_cache=False).logits for it in parts], 1)


def recurrent_layer(model):
    """The first accelerated module that holds no other."""
    ours = [it for it in model.modules() if hasattr(type(it), "_kernfit_stock")]
    return next(it for it in ours if len(set(ours) & set(it.modules())) == 1)


def cached(output):
    """A model's cache, as the keyword that takes it back."""
    (name,) = (
        it for it in ("cache", "cache_params", "past_key_values") if it in output.keys()
    )
    return {name: output[name]}


def new_cache(model):
    """As the keyword that takes it."""
    names = inspect.signature(model.forward).parameters
    name = next(
        it for it in ("cache", "cache_params", "past_key_values") if it in names
    )
    own = getattr(sys.modules[type(model).__module__], "MiniMaxCache", None)
    return {name: own() if own else transformers.DynamicCache(config=model.config)}


def cache_contents(output):
    (cache,) = cached(output).values()
    layer = cache.layers[0]
    held = {"conv": layer.conv_states[0], "recurrent": layer.recurrent_states[0]}
    held |= {f"conv {i}": it for i, it in layer.conv_states.items() if i}
    held["count"] = getattr(layer, "cumulative_length_linear", None)
    return {name: it for name, it in held.items() if it is not None}


def gradients(model, loss):
    named = {name: it for name, it in model.named_parameters() if it.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
    return {name: it for name, it in zip(named, found, strict=True) if it is not None}


def assert_near(got, wanted, tolerance=1e-4):
    """As a relative 2-norm error. Tensors, or dicts of them."""
    if not isinstance(wanted, dict):
        got, wanted = {"": got}, {"": wanted}
    assert wanted and got.keys() == wanted.keys()
    for name, it in wanted.items():
        assert (got[name].shape, got[name].dtype) == (it.shape, it.dtype), name
        error = (got[name].double() - it.double()).norm()
        assert error <= tolerance * it.double().norm(), name


@pytest.fixture
def called(monkeypatch):
    """The operations that have run. One that earlier tests called often would skip its dispatcher."""
    names, call = [], Dispatcher.__call__

    def noting(self, *arguments):
        names.append(self.name)
        return call(self, *arguments)

    monkeypatch.setattr(Dispatcher, "__call__", noting)
    forgetful = property(lambda _: {}, lambda self, it: vars(self).update(repeats=it))
    monkeypatch.setattr(Dispatcher, "repeats", forgetful, raising=False)
    return names
