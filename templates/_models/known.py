"""The classes that `accelerate` knows, and what serves each."""

from collections.abc import Callable
from typing import Any

from .architectures import ARCHITECTURES

STOCK = "_kernfit_stock"  # an accelerated class's attribute: the class it stands in for
RANKS = "_kernfit_ranks"  # holds the process group, on a model and its layers

# The minor release of FLA whose layers these modules have been checked against.
FLA_RELEASE = (0, 6)

_MODELING = "transformers.models.{0}.modeling_{0}.{1}"
BACKBONES = {
    _MODELING.format(name, model): "backbones"
    for name, it in ARCHITECTURES.items()
    for model in it.models.split()
} | {"fla.models.modeling_utils.FLAModel": "fla_backbones"}
# A module here, an architecture's form, or a user's function.
LAYERS: dict[str, str | Callable[..., Any]] = {
    _MODELING.format(name, it.layer): it.form for name, it in ARCHITECTURES.items()
}
LAYERS |= {
    "fla.layers.gated_deltanet.GatedDeltaNet": "fla_delta",
    "fla.layers.kda.KimiDeltaAttention": "fla_delta",
    "fla.layers.delta_net.DeltaNet": "fla_delta",
    "fla.layers.gla.GatedLinearAttention": "fla_attention",
    "fla.layers.simple_gla.SimpleGatedLinearAttention": "fla_attention",
    "fla.layers.multiscale_retention.MultiScaleRetention": "fla_attention",
    "fla.modules.causal_conv1d.ops.ShortConvolution": "fla_parts",
    "fla.modules.norm.fused_norm_gate.FusedRMSNormGated": "fla_parts",
}
MODULES = {str(it).partition(".")[0] for it in (BACKBONES | LAYERS).values()}

# These do not pass a packed batch's bounds on to these children, up to this release if any.
DROPS_BOUNDS: dict[str, tuple[str, tuple[int, int] | None]] = {
    _MODELING.format("mamba2", "Mamba2ForCausalLM"): ("backbone", (5, 24)),
    _MODELING.format("lfm2", "Lfm2DecoderLayer"): ("conv", (5, 21)),
    _MODELING.format("lfm2_moe", "Lfm2MoeDecoderLayer"): ("conv", (5, 21)),
} | {
    _MODELING.format(name, cls): (children, None)
    for name, it in ARCHITECTURES.items()
    for cls, children in it.drops.items()
}


def path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register(
    layer: type,
    model: type,
    *,
    like: str | None = None,
    mix: Callable[..., Any] | None = None,
) -> None:
    """Have `accelerate` serve this class of layer, in this class of transformers model.

    The layer is `like` that of a known `model_type`, or `mix(layer, call)` computes it.
    """
    for name, it in (("layer", layer), ("model", model)):
        if not (isinstance(it, type) and hasattr(it, "forward")):
            raise TypeError(f"{name} is {it!r:.60}; expected a class of module")
    if (like is None) == (mix is None):
        raise TypeError("expected one of like and mix")
    if like is not None and like not in ARCHITECTURES:
        raise ValueError(
            f"like is {like!r}; expected one of {', '.join(ARCHITECTURES)}"
        )
    if mix is not None and not callable(mix):
        raise TypeError(f"mix is {type(mix).__name__}; expected a function")
    LAYERS[path_of(layer)] = mix or ARCHITECTURES[str(like)].form
    BACKBONES[path_of(model)] = "backbones"
