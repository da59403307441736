"""From a transformers `config.json` to the sizes of that model's recurrent layer.

The defaults are transformers', for a file that leaves a key out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernfit.errors import UserError, quoted


@dataclass(frozen=True)
class Delta:
    H: int
    HV: int
    K: int
    V: int
    W: int
    doubled: bool = False  # beta goes up to 2
    per_channel: bool = False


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


Layer = Delta | Mamba | ShortConv


class Keys:
    """A config's values. Of several names for one, the first that is set counts."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def size(self, names: str, default: int) -> int:
        name, value = self._first(names, default)
        if type(value) is not int or value < 1:
            raise UserError(
                f"{name} is {quoted(value)}; expected a whole number from 1"
            )
        return value

    def flag(self, names: str, default: bool) -> bool:
        name, value = self._first(names, default)
        if not isinstance(value, bool):
            raise UserError(f"{name} is {quoted(value)}; expected true or false")
        return value

    def table(self, name: str) -> "Keys":
        value = self.values.get(name) or {}
        if not isinstance(value, Mapping):
            raise UserError(f"{name} is {quoted(value)}; expected an object")
        return Keys(value)

    def _first(self, names: str, default: Any) -> tuple[str, Any]:
        given = [
            it for it in names.split() if self.values.get(it) not in (None, "auto")
        ]
        return (given[0], self.values[given[0]]) if given else (names, default)


def _qwen(keys: Keys) -> Delta:
    return Delta(
        keys.size("linear_num_key_heads", 16),
        keys.size("linear_num_value_heads", 32),
        keys.size("linear_key_head_dim", 128),
        keys.size("linear_value_head_dim", 128),
        keys.size("linear_conv_kernel_dim", 4),
    )


def _olmo(keys: Keys) -> Delta:
    H = keys.size("linear_num_key_heads num_attention_heads", 30)
    K = keys.size("linear_key_head_dim", 3 * keys.size("hidden_size", 3840) // (4 * H))
    return Delta(
        H,
        keys.size("linear_num_value_heads num_attention_heads", 30),
        K,
        keys.size("linear_value_head_dim", 2 * K),
        keys.size("linear_conv_kernel_dim", 4),
        doubled=keys.flag("linear_allow_neg_eigval", True),
    )


def _kimi(keys: Keys) -> Delta:
    own = keys.table("linear_attn_config")
    heads = own.size("num_heads", keys.size("linear_num_heads", 32))
    size = own.size("head_dim", keys.size("linear_head_dim", 128))
    W = own.size("short_conv_kernel_size", keys.size("linear_conv_kernel_dim", 4))
    return Delta(heads, heads, size, size, W, per_channel=True)


def _mamba2(keys: Keys) -> Mamba:
    return Mamba(
        keys.size("n_groups", 8),
        keys.size("num_heads", 128),
        keys.size("state_size", 128),
        keys.size("head_dim", 64),
        keys.size("conv_kernel", 4),
        keys.flag("use_conv_bias", True),
    )


def _nemotron(keys: Keys) -> Mamba:
    return Mamba(
        keys.size("mamba_n_groups n_groups", 8),
        keys.size("mamba_num_heads", 128),
        keys.size("ssm_state_size", 128),
        keys.size("mamba_head_dim", 64),
        keys.size("mamba_d_conv conv_kernel", 4),
        keys.flag("mamba_conv_bias use_conv_bias", True),
    )


def _granite(keys: Keys, channels: int | None = None, **norm: bool) -> Mamba:
    heads = keys.size("mamba_n_heads", 128)
    channels = channels or keys.size("mamba_expand", 2) * keys.size("hidden_size", 4096)
    return Mamba(
        keys.size("mamba_n_groups", 1),
        heads,
        keys.size("mamba_d_state", 256),
        keys.size("mamba_d_head", channels // heads),
        keys.size("mamba_d_conv", 4),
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


def _lfm2(keys: Keys) -> ShortConv:
    width, bias = keys.size("conv_L_cache", 3), keys.flag("conv_bias", False)
    return ShortConv(keys.size("hidden_size", 2560), width, bias)


READERS: dict[str, Callable[[Keys], Layer]] = {
    "qwen3_next": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "olmo_hybrid": _olmo,
    "kimi_linear": _kimi,
    "mamba2": _mamba2,
    "nemotron_h": _nemotron,
    "granitemoehybrid": _granite,
    "falcon_h1": _falcon,
    "lfm2": _lfm2,
}


def read(config: Mapping[str, Any]) -> tuple[Layer, object]:
    """The layer, and the dtype that the config states, if any."""
    text = Keys(config).table("text_config").values  # of a multimodal model
    values = text or config
    name = values.get("model_type", config.get("model_type"))
    if name is None:
        raise UserError("there is no model_type; expected a config of transformers")
    reader = READERS.get(str(name).removesuffix("_text"))
    if reader is None:
        raise UserError(
            f"a {quoted(name)} model has no layer that kernfit knows "
            f"(it knows {', '.join(READERS)})"
        )
    if not _has_recurrent_layer(values):
        raise UserError(f"this {name} model has no recurrent layer for kernfit to run")
    stated = (it.get(key) for it in (config, text) for key in ("dtype", "torch_dtype"))
    return reader(Keys(values)), next(filter(None, stated), None)


def _has_recurrent_layer(values: Mapping[str, Any]) -> bool:
    kinds = values.get("layer_types") or values.get("layers_block_type")
    if isinstance(kinds, list):
        return any(
            it in ("linear_attention", "mamba", "conv", "hybrid") for it in kinds
        )
    return "M" in str(values.get("hybrid_override_pattern", "M"))
