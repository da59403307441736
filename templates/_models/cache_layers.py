"""A place in the cache for a layer whose stock code keeps its states elsewhere.

There they follow beams and `reset`, and count the tokens, as other models' do.
"""

from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

FROM_STOCK = (
    "the cache was filled by the stock model, which keeps this layer's state elsewhere; "
    "expected a new cache, or one that the accelerated model has filled"
)


def layer_in(cache: Any, index: int) -> Any:
    """That layer of the cache, which from now on is a recurrent one."""
    layers = cache.layers
    while len(layers) <= index:
        layers.append(cache.layer_class_to_replicate())
    if not hasattr(layers[index], "has_previous_state"):
        layers[index] = LinearAttentionLayer()
    return layers[index]


def count(cache: Any, index: int, x: Tensor) -> None:
    """A cache counts its tokens by a convolution's state. This one has no channels."""
    cache.update_conv_state(x.detach().mT[:, :0], index, conv_kernel_size=1)
