"""The config entries for all the calls that SGLang's plug-in makes for one rank's shard of a layer.

Weights' dtypes stay open, as SGLang keeps some of them in fp32.
"""

from kernfit.errors import UserError
from kernfit.templates._declarations.model_configs import Delta, Layer, Mamba
from kernfit.templates._declarations.model_entries import (
    _WEIGHTS,
    Entry,
    Keys,
    _in_dtype,
    _open,
    _slices,
)
from kernfit.templates._shared.journal import input_ring

_SERVING: Keys = {
    **dict.fromkeys(["packed", "in_place", "remembers", "pooled"], True),
    **dict.fromkeys(["offsets", "slots_dtype"], "int32"),
    **_open("has_fresh has_out batch_invariant A_dtype"),
    **_WEIGHTS,
    "index_bits": 64,  # pools are large
    "sample": [{"B": 1, "T": 64, "edges": 65}],
}
# Pages set the rows' strides, each a multiple of 16 bytes.
_ROWS = dict.fromkeys("past pool low_plane past_keys past_writes".split(), 8)
_ROWS |= {"past_decays": 4, "cursors": 4}
_CACHE: Keys = {
    "cached": True,
    **_open("has_drafts has_accepted"),
    **dict.fromkeys(["drafts_dtype", "accepted_dtype"], "int32"),
    "state_dtype": "bfloat16",
    "layout.past": "history_first",
    **{f"strides.{it}.pool_rows": f"multiple of {n}" for it, n in _ROWS.items()},
}
# SGLang sets these pools' dtypes apart from the model's.
_POOLS: Keys = _open("state_dtype past_dtype") | {"layout.pool": "v_first"}


def entries(layer: Layer, dtype: object) -> list[Entry]:
    """For a model that computes in `dtype`, or without one in any."""
    family, mixer = _mixer(layer)
    pools = _POOLS | {"history": layer.W - 1}
    if isinstance(layer, Delta) and layer.per_channel:
        pools["layout.past"] = "history_first"
    stores = {
        "In SGLang, on a cache": _CACHE | {"history": input_ring(layer.W)},
        "In SGLang, on its own pools: where another component reads them": pools,
    }
    wanted = {comment: mixer | _SERVING | it for comment, it in stores.items()}
    return [
        (family, _in_dtype(keys, dtype) if dtype else keys, comment)
        for comment, keys in wanted.items()
    ]


def _mixer(layer: Layer) -> tuple[str, Keys]:
    if isinstance(layer, Delta) and not layer.doubled:
        return "gated_delta_mixer", _delta(layer)
    if isinstance(layer, Mamba) and layer.normed:
        return "ssd_mixer", _mamba(layer)
    raise UserError(
        "kernfit leaves this model to SGLang; it serves Qwen3.5, Qwen3-Next, "
        "Kimi Linear, and Mamba-2 layers that have a norm"
    )


def _delta(it: Delta) -> Keys:
    keys: Keys = {"H": it.H, "HV": it.HV, "K": it.K, "V": it.V, "W": it.W}
    keys |= {"per_channel": it.per_channel} | _open("layout.beta")
    if it.per_channel:  # one projection gives qkv, b and the gates' K low-rank inputs
        keys |= {"activation": "sigmoid"} | _slices("qkv", it.K, it.HV)
        return keys | _slices("z g", it.K)
    # `output_gate_type` chooses the activation, and one projection may give qkv, z, b and a.
    keys |= _open("activation layout.g") | {"align.g": "any"}
    return keys | _slices("qkv z", it.K, it.V, 2 * it.HV)


def _mamba(it: Mamba) -> Keys:
    """SGLang's norm has the scan's groups and comes after the gate, whatever the config says."""
    keys: Keys = {"H": it.groups, "HV": it.heads, "K": it.N, "V": it.P, "W": it.W}
    keys |= {"norm_groups": it.groups, "has_conv_bias": it.conv_bias}
    keys |= _open("skip_dtype layout.dt") | {"layout.skip": "per_head"}
    projected = it.heads * it.P // it.groups, 2 * it.groups * it.N, it.heads
    return keys | _slices("qkv z", *projected)
