"""The config entries for all the calls that `accelerate` makes for one layer.

Weights' dtypes stay open: loaders and autocast keep some of them in fp32.
"""

from typing import Any

from kernfit.spec import DYNAMIC
from kernfit.templates._declarations.model_configs import (
    Delta,
    Layer,
    Lightning,
    Mamba,
    Mamba1,
    ResidualConv,
    RgLru,
    ShortConv,
)
from kernfit.templates._shared.journal import SHORT, input_ring

Keys = dict[str, Any]  # a dot in a key is a dot in the TOML
Entry = tuple[str, Keys, str]  # a family, its keys, and what it serves

# The longest inputs need 64-bit offsets.
ANY_LENGTH: Keys = {"packed": DYNAMIC, "backward": True, "index_bits": [32, 64]}
ONE_TOKEN: Keys = {"T": 1, "in_place": True, "sample": [{"B": 1}, {"B": 64}]}
UNFUSED = "Where the mixer does not fit: gradients through a cache, hooks on its parts"


def entries(layer: Layer, dtype: object) -> list[Entry]:
    """For a model that computes in `dtype`, or without one in any."""
    return [
        (family, _in_dtype(keys, dtype) if dtype else keys, comment)
        for family, keys, comment in _entries(layer)
    ]


def purpose(keys: Keys) -> str:
    """The end of an entry's name. Entries with one name share what kernels they can."""
    if keys.get("cached"):
        return "verify"
    return "decode" if keys.get("T") == 1 else "prefill"


def _in_dtype(keys: Keys, dtype: object) -> Keys:
    """`tune` and `warmup` start from the samples, where all weights have that dtype."""
    weights = {
        it: dtype for it in ("A_dtype", "bias_dtype", "skip_dtype") if it in keys
    }
    samples = [it | weights for it in keys.get("sample", [{}])]
    return {"dtype": dtype} | keys | ({"sample": samples} if any(samples) else {})


def _entries(layer: Layer) -> list[Entry]:
    match layer:
        case Delta():
            return _delta(layer)
        case Mamba():
            return _mamba(layer)
        case ShortConv(D, W, bias):
            return _alone("causal_conv1d", _convolution(D, W, bias, None), _CONVOLVING)
        case ResidualConv():
            return _residual_conv(layer)
        case Lightning():
            return _lightning(layer)
        case Mamba1():
            return _mamba1(layer)
        case RgLru():
            return _rg_lru(layer)


def _alone(family: str, keys: Keys, prefill: Keys) -> list[Entry]:
    """For an operation that no mixer holds."""
    return [
        (family, keys | prefill, "Prefill and training"),
        (family, keys | ONE_TOKEN, "Decoding"),
    ]


def _open(axes: str) -> Keys:
    return dict.fromkeys(axes.split(), DYNAMIC)


def _slices(tensors: str, *sizes: int) -> Keys:
    """Of one tensor, cut into runs of these sizes."""
    if all(it % 8 == 0 for it in sizes):
        return {f"layout.{it}": "strided" for it in tensors.split()}
    settings = {"layout": DYNAMIC, "align": "any"}
    return {f"{k}.{it}": v for k, v in settings.items() for it in tensors.split()}


_CONVOLVING = ANY_LENGTH | _open("initial_state in_place")
_SCANNING = ANY_LENGTH | _open("initial_state final_state in_place")
_MIXING = ANY_LENGTH | _open("in_place remembers final_state")
# For what runs so seldom that Hopper's own kernels would only be more to review.
_PORTABLE: Keys = {
    f"{of}knobs.{name}": False
    for of in ("", "backward_")
    for name in ("PIPELINES", "GLUON_PREPARE")
}
# These would add 1,600 lines to a package.
_FEWER_SCHEDULES: Keys = {
    "knobs.GLUON_PREPARE": False,
    "backward_knobs.PIPELINED_SWEEPS": False,
}
_WEIGHTS = _open("weight_dtype norm_dtype bias_dtype")


def _verifying(family: str, mixer: Keys) -> Entry:
    """One row's drafts. So few tokens need no kernels for chunks."""
    keys = dict(mixer)
    flags = "packed in_place remembers pooled cached has_drafts has_accepted"
    keys |= dict.fromkeys(flags.split(), True)
    counts = "offsets slots_dtype drafts_dtype accepted_dtype"
    keys |= dict.fromkeys(counts.split(), "int32")
    keys |= {"T": f"at most {SHORT}", "history": input_ring(mixer["W"], SHORT - 1)}
    keys |= {"state_dtype": "bfloat16", "layout.past": "history_first"}
    keys |= dict.fromkeys(["layout.pool", "layout.low_plane"], "v_first")
    keys["sample"] = [{"B": 1, "T": 4, "edges": 2}]
    return family, keys, "Verifying drafts"


def _convolution(D: int, W: int, bias: bool, activation: str | None) -> Keys:
    keys = {"D": D, "W": W, "history": W, "has_bias": bias, **_open("weight_dtype")}
    return keys | ({"activation": activation} if activation else {})


def _delta(it: Delta) -> list[Entry]:
    heads: Keys = {
        "H": it.H,
        "HV": it.HV,
        "K": it.K,
        "V": it.V,
        "per_channel": it.per_channel,
    }
    heads |= {} if it.per_channel else {"align.g": "any"}
    gate = {"activation": it.gate}
    mixer = heads | gate | _WEIGHTS | _open("A_dtype") | {"W": it.W, "history": it.W}
    mixer["beta_activation"] = "twice_sigmoid" if it.doubled else "sigmoid"
    mixer |= {"bounded": True} if it.bounded else {}
    channels = 2 * it.H * it.K + it.HV * it.V
    rule = heads | {"l2norm": True} | _slices("q k v", it.K, it.V)
    if it.HV * it.V >= 4096:  # too wide for segments to pay
        rule["knobs.wanted_parts"] = 1
    prefill = mixer | _MIXING | ({} if it.per_channel else _FEWER_SCHEDULES)
    norm = gate | _open("weight_dtype") | {"width": it.V, "backward": True}
    return [
        ("gated_delta_mixer", prefill, "Prefill and training"),
        ("gated_delta_mixer", mixer | {"remembers": True} | ONE_TOKEN, "Decoding"),
        _verifying("gated_delta_mixer", mixer),
        (
            "causal_conv1d",
            _convolution(channels, it.W, False, "silu") | _CONVOLVING,
            UNFUSED,
        ),
        ("gated_delta_rule", rule | _SCANNING | _PORTABLE, ""),
        ("gated_rms_norm", norm | {"index_bits": [32, 64]}, ""),
    ]


def _mamba(it: Mamba) -> list[Entry]:
    inner, keys = it.heads * it.P, 2 * it.groups * it.N
    # Releases of transformers differ on whether the norm has the scan's groups.
    groups = DYNAMIC if it.groups > 1 else 1
    projected = inner // it.groups, keys, it.heads
    heads = {
        "H": it.groups,
        "HV": it.heads,
        "K": it.N,
        "V": it.P,
        **_open("skip_dtype"),
    }
    heads |= {"layout.dt": DYNAMIC, "layout.skip": "per_head", "layout.pool": "v_first"}
    mixer = heads | _WEIGHTS | _slices("qkv z", *projected)
    mixer |= {"W": it.W, "history": it.W, "has_conv_bias": it.conv_bias}
    mixer |= {"norm_groups": groups, "gate_first": it.gate_first}
    mixer |= {"A_is_log": True, **_open("A_dtype")}
    convolution = _convolution(inner + keys, it.W, it.conv_bias, "silu")
    convolution |= _slices("x", *projected)
    scan = heads | _open("bias_dtype") | _slices("q k v", it.N, it.P)
    scan |= dict.fromkeys(["dt_softplus", "has_dt_bias", "has_skip"], True)
    if not it.normed:
        scan |= {"has_z": True} | _slices("z", it.P, *projected)
    scanning = _SCANNING | {"layout.initial": "v_first"}
    norm = {"groups": groups, "gate_first": it.gate_first, **_open("weight_dtype")}
    norm |= _slices("z", *projected) | {"backward": True, "index_bits": [32, 64]}
    separate: list[Entry] = [
        ("causal_conv1d", convolution | _CONVOLVING, UNFUSED),
        ("ssd", scan | scanning | (_PORTABLE if it.normed else {}), ""),
    ]
    if it.normed:
        return [
            ("ssd_mixer", mixer | _MIXING, "Prefill and training"),
            ("ssd_mixer", mixer | {"remembers": True} | ONE_TOKEN, "Decoding"),
            _verifying("ssd_mixer", mixer),
            *separate,
            ("gated_rms_norm", norm, ""),
        ]
    return [
        ("causal_conv1d", separate[0][1], "Prefill and training"),
        separate[1],
        ("causal_conv1d", convolution | ONE_TOKEN, "Decoding"),
        ("ssd", scan | ONE_TOKEN, ""),
        (
            "ssd_mixer",
            {"T": 1},
            "Never called without a norm, but `accelerate` imports them",
        ),
        ("gated_rms_norm", {"width": inner}, ""),
    ]


def _residual_conv(it: ResidualConv) -> list[Entry]:
    """The cache holds these windows in fp32."""
    keys = _convolution(0, it.W, False, None) | {"D": list(it.widths)}
    keys |= {"has_residual": True, "state_dtype": "float32"}
    return _alone("causal_conv1d", keys, _CONVOLVING)


def _lightning(it: Lightning) -> list[Entry]:
    keys: Keys = {"H": it.H, "HV": it.H, "K": it.K, "V": it.K}
    keys |= _slices("q k v", it.K) | {"layout.g": "per_head", "align.g": "any"}
    norm = {"width": it.H * it.K, "activation": "sigmoid", **_open("weight_dtype")}
    return [
        *_alone("gated_attention", keys, _SCANNING),
        ("gated_rms_norm", norm | {"backward": True, "index_bits": [32, 64]}, ""),
        ("causal_conv1d", {"T": 1}, "Never called, but `accelerate` imports it"),
    ]


def _mamba1(it: Mamba1) -> list[Entry]:
    convolution = _convolution(it.channels, it.W, it.conv_bias, "silu")
    scan: Keys = {"channels": it.channels, "N": it.N, "groups": it.groups or 1}
    scan |= dict.fromkeys(["projects", "dt_softplus", "has_skip", "has_z"], True)
    scan |= _open("skip_dtype bias_dtype layout.k layout.q")
    if it.groups:
        scan["has_dt_bias"] = True
    else:
        # An adapter on `dt_proj` adds the bias itself, and a norm may widen `B` and `C`.
        scan |= _open("has_dt_bias projection_dtype") | _slices("z", it.channels)
        convolution |= _slices("x", it.channels)
    return [
        *_alone("causal_conv1d", convolution, _CONVOLVING),
        *_alone("selective_scan", scan, _SCANNING),
    ]


def _rg_lru(it: RgLru) -> list[Entry]:
    convolution = _convolution(it.channels, it.W, True, None)
    scan = {"channels": it.channels, "N": 1, "dt_dtype": "float32"}
    return [
        *_alone("causal_conv1d", convolution, _CONVOLVING),
        *_alone("selective_scan", scan, _SCANNING),
    ]
