"""The config entries for all the calls that SGLang's plug-in makes for one rank's shard of a layer."""

from kernfit.errors import UserError
from kernfit.templates._declarations.model_configs import Delta, Layer, Mamba
from kernfit.templates._declarations.model_entries import Entry, Keys
from kernfit.templates._declarations.serving_entries import (
    both_stores,
    delta_keys,
    mamba_keys,
)


def entries(layer: Layer, dtype: object) -> list[Entry]:
    """For a model that computes in `dtype`, or without one in any."""
    if isinstance(layer, Delta) and not layer.doubled:
        mixer = delta_keys(layer, 2 * layer.HV)  # one projection may give b and a too
        pools: Keys = {"layout.past": "history_first"} if layer.per_channel else {}
        return both_stores("SGLang", "gated_delta_mixer", mixer, pools, dtype)
    if isinstance(layer, Mamba) and layer.normed:
        return both_stores("SGLang", "ssd_mixer", mamba_keys(layer), {}, dtype)
    raise UserError(
        "kernfit leaves this model to SGLang; it serves Qwen3.5, Qwen3-Next, "
        "Kimi Linear, and Mamba-2 layers that have a norm"
    )
