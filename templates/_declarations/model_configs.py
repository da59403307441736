"""From a transformers `config.json` to the sizes of that model's recurrent layer.

The defaults are transformers', for a file that leaves a key out.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kernfit.errors import UserError, quoted
from kernfit.spec import Size
from kernfit.templates._declarations import recurrences
from kernfit.templates._models.architectures import ARCHITECTURES
from kernfit.templates.causal_conv1d.family import WIDTH


@dataclass(frozen=True)
class Delta:
    H: int
    HV: int
    K: int
    V: int
    W: int
    doubled: bool = False  # beta goes up to 2
    per_channel: bool = False
    gate: str = "silu"  # the norm's
    bounded: bool = False  # the decay has a `lower_bound`


@dataclass(frozen=True)
class Mamba:
    groups: int
    heads: int
    N: int
    P: int
    W: int
    conv_bias: bool
    normed: bool = True
    gate_first: bool = True


@dataclass(frozen=True)
class ShortConv:
    D: int
    W: int
    bias: bool


@dataclass(frozen=True)
class ResidualConv:
    widths: tuple[int, ...]  # a layer has several
    W: int


@dataclass(frozen=True)
class Lightning:
    H: int
    K: int


@dataclass(frozen=True)
class Mamba1:
    channels: int
    N: int
    W: int
    conv_bias: bool
    groups: int | None = None  # Zamba's heads


@dataclass(frozen=True)
class RgLru:
    channels: int
    W: int


Layer = Delta | Mamba | ShortConv | ResidualConv | Lightning | Mamba1 | RgLru


_AXES = {it.name: it for it in (*recurrences.HEADS, WIDTH) if isinstance(it, Size)}
MOST = 2**31 - 1  # of a size that its family does not limit
MOST_VALUE_HEADS = 256  # to a key head of the delta rule


class Keys:
    """A config's values. Of several names for one, the first that is set counts."""

    def __init__(
        self,
        values: Mapping[str, Any],
        prefix: str = "",
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are an architecture's own, which go before those of a reader."""
        self.values, self.prefix, self.defaults = values, prefix, defaults or {}

    def size(self, names: str, default: int, axis: str = "H") -> int:
        """Within what the operations take for this axis of theirs."""
        name, value = self.first(names, default)
        choices = _AXES[axis].choices or (1, _AXES[axis].maximum or MOST)
        least, most = min(choices), max(choices)
        value = int(value) if type(value) is float and value.is_integer() else value
        if type(value) is not int or not least <= value <= most:
            raise UserError(
                f"{name} is {quoted(value)}; expected a whole number from {least} to {most}"
            )
        return value

    def heads(
        self, few: tuple[str, int], many: tuple[str, int], most: int = MOST
    ) -> tuple[int, int]:
        """Two counts of heads, by names and default. Up to `most` of `many` share one of `few`."""
        H, HV = self.size(*few), self.size(*many)
        if HV % H or HV > most * H:
            limit = f", and at most {most} times that" * (HV > most * H)
            raise UserError(
                f"{self.first(*many)[0]} is {HV}; "
                f"expected a multiple of {self.first(*few)[0]}, which is {H}{limit}"
            )
        return H, HV

    def flag(self, names: str, default: bool) -> bool:
        """transformers takes null for false."""
        name, value = self.first(names, default)
        if not isinstance(value, bool | None):
            raise UserError(f"{name} is {quoted(value)}; expected true or false")
        return bool(value)

    def derivable(self, names: str) -> "Keys":
        """Without those of these keys that leave transformers to work them out."""
        unset = [it for it in names.split() if self.values.get(it) in (None, "auto")]
        values = {key: it for key, it in self.values.items() if key not in unset}
        return Keys(values, self.prefix, self.defaults)

    def table(self, name: str) -> "Keys":
        value = self.values.get(name) or {}
        name = self.prefix + name
        if not isinstance(value, Mapping):
            raise UserError(f"{name} is {quoted(value)}; expected an object")
        return Keys(value, f"{name}.", self.defaults)

    def first(self, names: str, default: Any) -> tuple[str, Any]:
        """The value, and what a message calls it."""
        for name in names.split():
            if name in self.values:
                return self.prefix + name, self.values[name]
        name = names.split()[0]
        return f"the default of {self.prefix}{name}", self.defaults.get(name, default)


def _qwen(keys: Keys) -> Delta:
    heads = ("linear_num_key_heads", 16), ("linear_num_value_heads", 32)
    name, gate = keys.derivable("output_gate_type").first("output_gate_type", "silu")
    if gate not in ("silu", "swish", "sigmoid"):
        raise UserError(f"{name} is {quoted(gate)}; expected silu or sigmoid")
    return Delta(
        *keys.heads(*heads, MOST_VALUE_HEADS),
        keys.size("linear_key_head_dim", 128, "K"),
        keys.size("linear_value_head_dim", 128, "V"),
        keys.size("linear_conv_kernel_dim", 4, "W"),
        gate="sigmoid" if gate == "sigmoid" else "silu",
    )


def _olmo(keys: Keys) -> Delta:
    keys = keys.derivable("linear_num_key_heads linear_num_value_heads")
    keys = keys.derivable("linear_key_head_dim linear_value_head_dim")
    H, HV = keys.heads(
        ("linear_num_key_heads num_attention_heads", 30),
        ("linear_num_value_heads num_attention_heads", 30),
        MOST_VALUE_HEADS,
    )
    share = 3 * keys.size("hidden_size", 3840) // (4 * H)
    K = keys.size("linear_key_head_dim", share, "K")
    return Delta(
        H,
        HV,
        K,
        keys.size("linear_value_head_dim", 2 * K, "V"),
        keys.size("linear_conv_kernel_dim", 4, "W"),
        doubled=keys.flag("linear_allow_neg_eigval", True),
    )


def _kda(heads: int, size: int, W: int, bounded: bool) -> Delta:
    form: dict[str, Any] = {"per_channel": True, "gate": "sigmoid", "bounded": bounded}
    return Delta(heads, heads, size, size, W, **form)


def _kimi(keys: Keys, heads: int = 32, bounded: bool = False) -> Delta:
    own = keys.table("linear_attn_config")
    heads = own.size("num_heads", keys.size("linear_num_heads", heads))
    size = own.size("head_dim", keys.size("linear_head_dim", 128, "K"), "K")
    W = keys.size("linear_conv_kernel_dim", 4, "W")
    return _kda(heads, size, own.size("short_conv_kernel_size", W, "W"), bounded)


def _glm(keys: Keys) -> Delta:
    own = keys.table("linear_attn_config")
    _, bound = own.first("gate_lower_bound", keys.first("linear_lower_bound", -5.0)[1])
    is_safe = bool(own.values) and own.flag("safe_gate", True)
    return _kimi(keys, 64, bound is not None or is_safe)


def _bailing(keys: Keys) -> Delta:
    """Once transformers has saved the config, `head_dim` is that of the attention layers."""
    return _kda(
        keys.size("num_attention_heads", 32),
        keys.size("linear_head_dim head_dim", 128, "K"),
        keys.size("short_conv_kernel_size", 4, "W"),
        keys.flag("kda_safe_gate", True),
    )


def _mamba2(keys: Keys) -> Mamba:
    return Mamba(
        *keys.heads(("n_groups", 8), ("num_heads", 128)),
        keys.size("state_size", 128, "K"),
        keys.size("head_dim", 64, "V"),
        keys.size("conv_kernel", 4, "W"),
        keys.flag("use_conv_bias", True),
    )


def _nemotron(keys: Keys) -> Mamba:
    return Mamba(
        *keys.heads(("mamba_n_groups n_groups", 8), ("mamba_num_heads", 128)),
        keys.size("ssm_state_size", 128, "K"),
        keys.size("mamba_head_dim", 64, "V"),
        keys.size("mamba_d_conv conv_kernel", 4, "W"),
        keys.flag("mamba_conv_bias use_conv_bias", True),
    )


def _granite(keys: Keys, channels: int | None = None, **norm: bool) -> Mamba:
    groups, heads = keys.heads(("mamba_n_groups", 1), ("mamba_n_heads", 128))
    channels = channels or keys.size("mamba_expand", 2) * keys.size("hidden_size", 4096)
    return Mamba(
        groups,
        heads,
        keys.size("mamba_d_state", 256, "K"),
        keys.derivable("mamba_d_head").size("mamba_d_head", channels // heads, "V"),
        keys.size("mamba_d_conv", 4, "W"),
        keys.flag("mamba_conv_bias", True),
        **norm,
    )


def _falcon(keys: Keys) -> Mamba:
    expands = keys.values.get("mamba_d_ssm", 1024) is None
    return _granite(
        keys,
        None if expands else keys.size("mamba_d_ssm", 1024),
        normed=keys.flag("mamba_rms_norm", False),
        gate_first=not keys.flag("mamba_norm_before_gate", True),
    )


def _zamba2(keys: Keys) -> Mamba:
    groups, heads = keys.heads(("mamba_ngroups", 1), ("n_mamba_heads", 8))
    channels = keys.size("mamba_expand", 2) * keys.size("hidden_size", 2560)
    return Mamba(
        groups,
        heads,
        keys.size("mamba_d_state", 64, "K"),
        keys.size("mamba_headdim", channels // heads, "V"),
        keys.size("mamba_d_conv", 4, "W"),
        conv_bias=True,
    )


def _product(keys: Keys, *factors: tuple[str, int]) -> int:
    """Of sizes, by names and default, as a count of channels."""
    product = math.prod(keys.size(*it) for it in factors)
    if product > MOST:
        given = (f"{keys.first(*it)[0]} is {keys.size(*it)}" for it in factors)
        raise UserError(f"{' and '.join(given)}; expected at most {MOST} channels")
    return product


def _mamba(keys: Keys) -> Mamba1:
    """A stated `intermediate_size` goes before `expand`, as Falcon Mamba needs."""
    channels = _product(keys, ("expand", 2), ("hidden_size", 768))
    return Mamba1(
        keys.size("intermediate_size", channels),
        keys.size("state_size", 16, "K"),
        keys.size("conv_kernel", 4, "W"),
        keys.flag("use_conv_bias", True),
    )


def _jamba(keys: Keys, hidden: int = 4096) -> Mamba1:
    return Mamba1(
        _product(keys, ("mamba_expand", 2), ("hidden_size", hidden)),
        keys.size("mamba_d_state", 16, "K"),
        keys.size("mamba_d_conv", 4, "W"),
        keys.flag("mamba_conv_bias", True),
    )


def _zamba(keys: Keys) -> Mamba1:
    layer, heads = _jamba(keys, 3712), ("n_mamba_heads", 2)
    if layer.channels % keys.size(*heads):
        raise UserError(
            f"{keys.first(*heads)[0]} is {keys.size(*heads)}; "
            f"expected a divisor of the {layer.channels} channels"
        )
    return replace(layer, groups=keys.size(*heads))


def _griffin(keys: Keys) -> RgLru:
    channels = keys.derivable("lru_width").size("lru_width hidden_size", 2560)
    return RgLru(channels, keys.size("conv1d_width", 4, "W"))


def _minimax(keys: Keys) -> Lightning:
    heads = keys.size("num_attention_heads", 32)
    share = keys.size("hidden_size", 4096) // heads
    return Lightning(heads, keys.derivable("head_dim").size("head_dim", share, "K"))


def _inkling(keys: Keys) -> ResidualConv:
    """Of the residual stream, and of the keys and values of both kinds of attention."""
    widths = {
        keys.size("hidden_size", 6144),
        _product(keys, ("num_key_value_heads", 8), ("head_dim", 128)),
        _product(keys, ("swa_num_key_value_heads", 16), ("swa_head_dim", 128)),
    }
    W = keys.size("sconv_kernel_size conv_kernel_size", 4, "W")
    return ResidualConv(tuple(sorted(widths)), W)


def _state_spaces_type(keys: Keys) -> str:
    name, kind = keys.table("ssm_cfg").first("layer", "Mamba1")
    if kind not in ("Mamba1", "Mamba2"):
        raise UserError(f"{name} is {quoted(kind)}; expected 'Mamba1' or 'Mamba2'")
    return "mamba" if kind == "Mamba1" else "mamba2"


def _state_spaces(keys: Keys) -> Mamba | Mamba1:
    """The checkpoints of Mamba's authors, whose defaults are mamba-ssm's."""
    own = keys.table("ssm_cfg")
    channels = own.size("expand", 2) * keys.size("d_model", 2560)
    W, conv_bias = own.size("d_conv", 4, "W"), own.flag("conv_bias", True)
    if _state_spaces_type(keys) == "mamba":
        return Mamba1(channels, own.size("d_state", 16, "K"), W, conv_bias)
    P = own.size("headdim", 64, "V")
    return Mamba(
        own.size("ngroups", 1),
        own.derivable("d_ssm").size("d_ssm", channels) // P,
        own.size("d_state", 128, "K"),
        P,
        W,
        conv_bias,
        normed=own.flag("rmsnorm", True),
        gate_first=not own.flag("norm_before_gate", False),
    )


def _lfm(keys: Keys) -> ShortConv:
    width, bias = keys.size("conv_L_cache", 3, "W"), keys.flag("conv_bias", False)
    return ShortConv(keys.size("hidden_size", 2560), width, bias)


def _codec(keys: Keys) -> ShortConv:
    """Of its decoder, which is what streams."""
    return _lfm(keys.table("decoder_config"))


# By an architecture's `keys`.
READERS: dict[str, Callable[[Keys], Layer]] = {
    "qwen": _qwen,
    "olmo": _olmo,
    "kimi": _kimi,
    "glm": _glm,
    "bailing": _bailing,
    "mamba2": _mamba2,
    "nemotron": _nemotron,
    "granite": _granite,
    "falcon": _falcon,
    "zamba2": _zamba2,
    "lfm": _lfm,
    "codec": _codec,
    "inkling": _inkling,
    "minimax": _minimax,
    "mamba": _mamba,
    "jamba": _jamba,
    "zamba": _zamba,
    "griffin": _griffin,
}


def model_type(config: Mapping[str, Any]) -> str:
    """That of the language model, in a multimodal one."""
    name = Keys(config).table("text_config").values.get("model_type")
    name = name or config.get("model_type")
    if not name and "ssm_cfg" in config:
        return _state_spaces_type(Keys(config))
    if not name:
        raise UserError("there is no model_type; expected a config of transformers")
    return str(name).removesuffix("_text").removesuffix("_mm_model")


def read(
    config: Mapping[str, Any], like: str | None = None
) -> tuple[Layer, dict[str, object]]:
    """The layer, and by their keys the dtypes that the config states.

    It is read as that of the architecture `like`, or else of its own.
    transformers takes that of `text_config` for the language model alone, and the outer one
    for the whole of a multimodal model.
    """
    outer = Keys(config)
    text = outer.table("text_config")
    keys = text if text.values else outer
    name = like or model_type(config)
    if name not in ARCHITECTURES:
        raise UserError(
            f"a {quoted(name)} model has no layer that kernfit knows "
            f"(it knows {', '.join(ARCHITECTURES)}; --like names one with the same keys)"
        )
    if not _has_recurrent_layer(keys.values):
        raise UserError(f"this {name} model has no recurrent layer for kernfit to run")
    it = ARCHITECTURES[name]
    is_mambas_own = "ssm_cfg" in config and "model_type" not in config
    reader = _state_spaces if is_mambas_own else READERS[it.keys]
    layer = reader(Keys(keys.values, keys.prefix, it.defaults))
    names = "dtype torch_dtype"
    stated = dict(it.derivable(names).first(names, None) for it in (text, outer))
    return layer, {key: it for key, it in stated.items() if it}


def _has_recurrent_layer(values: Mapping[str, Any]) -> bool:
    kinds = values.get("layer_types") or values.get("layers_block_type")
    if isinstance(kinds := kinds or values.get("block_types"), list):
        ours = "linear_attention mamba conv hybrid hybrid_sliding recurrent".split()
        return any(it in ours for it in kinds)
    return "M" in str(values.get("hybrid_override_pattern", "M"))
