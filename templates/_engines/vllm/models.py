"""The models that kernfit serves, and the sizes of their layers on one rank."""

import copy
from typing import Any

from . import private_vllm as vllm
from .layers import Kimi, Mamba2, Mixer, Olmo, Qwen

MIXERS: dict[str, type[Mixer]] = {
    vllm.QWEN: Qwen,
    vllm.OLMO: Olmo,
    vllm.KIMI: Kimi,
    vllm.MAMBA2: Mamba2,
}
# Other models have these layers too, but may go around them or read their pages.
MODELS: dict[str, type[Mixer]] = {
    "Qwen3NextForCausalLM": Qwen,
    "Qwen3_5ForCausalLM": Qwen,
    "Qwen3_5ForConditionalGeneration": Qwen,
    "Qwen3_5MoeForCausalLM": Qwen,
    "Qwen3_5MoeForConditionalGeneration": Qwen,
    "OlmoHybridForCausalLM": Olmo,
    "KimiLinearForCausalLM": Kimi,
    "Mamba2ForCausalLM": Mamba2,
    "NemotronHForCausalLM": Mamba2,
    "GraniteMoeHybridForCausalLM": Mamba2,
    "FalconH1ForCausalLM": Mamba2,
}


def mixer_of(model: type) -> type[Mixer] | None:
    """None too for another plug-in's class of a name that we know."""
    return MODELS.get(model.__name__) if model.__module__.startswith("vllm.") else None


def sizes_of(model: Any, config: Any) -> tuple[int, int, int, int, int]:
    """H, HV, K, V and W. They come from the model's class, as a stage of a pipeline may hold no recurrent layer."""
    plain = copy.copy(config)
    plain.speculative_config = None  # drafts widen the convolution's window
    window, (HV, V, K) = model.get_mamba_state_shape_from_config(plain)
    D, kept = window if vllm.is_conv_state_dim_first() else window[::-1]
    return (D - HV * V) // (2 * K), HV, K, V, kept + 1
