"""What the entries of all engines share: a mixer's serving call, on a cache and on plain pools.

Weights' dtypes stay open, as engines keep some of them in fp32.
"""

from kernfit.templates._declarations.model_configs import Delta, Mamba
from kernfit.templates._declarations.model_entries import (
    _WEIGHTS,
    Entry,
    Keys,
    _in_dtype,
    _open,
    _slices,
)
from kernfit.templates._shared.journal import input_ring

_STEPS = {"B": 1, "T": 64, "edges": 65}
_SERVING: Keys = {
    **dict.fromkeys(["packed", "in_place", "remembers", "pooled"], True),
    **dict.fromkeys(["offsets", "slots_dtype"], "int32"),
    **_open("has_fresh has_out batch_invariant A_dtype"),
    **_WEIGHTS,
    "index_bits": 64,  # pools are large
    "sample": [_STEPS],
}
# Pages set the rows' strides, each a multiple of 16 bytes.
_ROWS = dict.fromkeys("past pool low_plane past_keys past_writes".split(), 8)
_ROWS |= {"past_decays": 4}
_CACHE: Keys = {
    "cached": True,
    **_open("has_drafts has_accepted compact history"),
    **dict.fromkeys(["drafts_dtype", "accepted_dtype"], "int32"),
    "state_dtype": "bfloat16",
    "layout.past": "history_first",
    **dict.fromkeys(["layout.pool", "layout.low_plane"], "v_first"),
    **{f"strides.{it}.pool_rows": f"multiple of {n}" for it, n in _ROWS.items()},
    **_open("strides.cursors.pool_rows"),
}
# Engines set these pools' dtypes apart from the model's.
_POOLS: Keys = _open("state_dtype past_dtype") | {"layout.pool": "v_first"}


def both_stores(
    engine: str, family: str, mixer: Keys, pools: Keys, dtype: object
) -> list[Entry]:
    """`pools` are the keys that this engine's pools add. Without a `dtype`, for any."""
    W = mixer["W"]
    ring = input_ring(W, max_drafts=1)
    stores = {
        f"In {engine}, on a cache": _CACHE | {"sample": [_STEPS | {"history": ring}]},
        f"In {engine}, on its own pools": _POOLS | {"history": W - 1} | pools,
    }
    wanted = {comment: mixer | _SERVING | it for comment, it in stores.items()}
    return [
        (family, _in_dtype(keys, dtype) if dtype else keys, comment)
        for comment, keys in wanted.items()
    ]


def delta_keys(it: Delta, *neighbours: int) -> Keys:
    """`neighbours` are the widths of what else a projection gives beside qkv and z."""
    keys: Keys = {"H": it.H, "HV": it.HV, "K": it.K, "V": it.V, "W": it.W}
    keys |= {"per_channel": it.per_channel} | _open("layout.beta")
    if it.per_channel:  # one projection gives qkv, b and the gates' K low-rank inputs
        keys |= {"activation": "sigmoid"} | _slices("qkv", it.K, it.HV)
        return keys | _slices("z g", it.K)
    # `output_gate_type` chooses the activation.
    keys |= _open("activation layout.g") | {"align.g": "any"}
    keys |= {"beta_activation": "twice_sigmoid"} if it.doubled else {}
    return keys | _slices("qkv z", it.K, it.V, *neighbours)


def mamba_keys(it: Mamba) -> Keys:
    """An engine's norm has the scan's groups and comes after the gate, whatever the config says."""
    keys: Keys = {"H": it.groups, "HV": it.heads, "K": it.N, "V": it.P, "W": it.W}
    keys |= {"norm_groups": it.groups, "has_conv_bias": it.conv_bias}
    keys |= _open("skip_dtype layout.dt") | {"layout.skip": "per_head"}
    projected = it.heads * it.P // it.groups, 2 * it.groups * it.N, it.heads
    return keys | _slices("qkv z", *projected)
