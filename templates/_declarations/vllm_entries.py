"""The config entries for all the calls that vLLM's plug-in makes for one rank's shard of a layer."""

from kernfit.errors import UserError
from kernfit.templates._declarations.model_configs import Delta, Layer, Mamba
from kernfit.templates._declarations.model_entries import Entry, Keys
from kernfit.templates._declarations.serving_entries import (
    both_stores,
    delta_keys,
    mamba_keys,
)


def entries(layer: Layer, dtype: object) -> list[Entry]:
    """In bf16, as vLLM runs a checkpoint in fp32 too."""
    if dtype == "float16":
        raise UserError(
            "kernfit leaves a model in float16 to vLLM; "
            "if vLLM runs it with --dtype bfloat16, give that here too"
        )
    if isinstance(layer, Delta):
        family, mixer = "gated_delta_mixer", delta_keys(layer)
        channels = 2 * layer.H * layer.K + layer.HV * layer.V
        state = layer.HV * layer.K * layer.V
    elif isinstance(layer, Mamba) and layer.normed:
        family, mixer = "ssd_mixer", mamba_keys(layer)
        channels = 2 * layer.groups * layer.N + layer.heads * layer.P
        state = layer.heads * layer.N * layer.P
    else:
        raise UserError(
            "kernfit leaves this model to vLLM; it serves Qwen3.5, Qwen3-Next, "
            "OLMo Hybrid, Kimi Linear, and Mamba-2 layers that have a norm"
        )
    return both_stores("vLLM", family, mixer, _pools(channels, state), "bfloat16")


def _pools(channels: int, state: int) -> Keys:
    """A page holds the convolution's window, and right behind it the state."""
    keys: Keys = {"layout.past": "history_first"}
    if channels % 8 or state % 8:
        keys |= {"align.past": "any", "align.pool": "any"}
        return keys | {f"strides.{it}.pool_rows": "dynamic" for it in ("past", "pool")}
    return keys | {
        f"strides.{it}.pool_rows": "multiple of 8" for it in ("past", "pool")
    }
