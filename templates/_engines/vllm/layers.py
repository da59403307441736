"""Each kind of vLLM's layers as a call of a mixer. The projections stay vLLM's.

Weights are looked up at each call, as vLLM may load them anew.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import private_vllm as vllm
from .paging import Paged


class Mixer(Paged):
    operation = "gated_delta_mixer"
    has_batch_invariance = False  # in the rest of vLLM's model

    @staticmethod
    def new_cache(ops: ModuleType, *sizes: int, **options: Any) -> Any:
        return ops.delta_cache(*sizes, **options)

    @staticmethod
    def refusal(layer: Any) -> str | None:
        """Why this layer is not what the mixer computes."""
        if layer.activation not in ("silu", "swish"):
            return f"its convolution's activation is {layer.activation}"
        return None


class Qwen(Mixer):
    has_batch_invariance = True

    def attach(self) -> None:
        super().attach()
        vllm.hook_qwen(self.layer, self.mix)
        self.orders = self._orders() if self.layer.gqa_interleaved_layout else None

    def _orders(self) -> tuple[Tensor, Tensor]:
        """Qwen3-Next groups its columns by key head. The layer sorts their numbers for us."""
        layer = self.layer
        widths = layer.conv_dim + layer.value_dim, 2 * layer.num_v_heads
        device = layer.A_log.device
        numbers = (torch.arange(it // layer.tp_size, device=device) for it in widths)
        parts = layer.fix_query_key_value_ordering(*(it[None] for it in numbers))
        flat = [it.flatten() for it in parts]
        return torch.cat(flat[:4]), torch.cat(flat[4:])

    def mix(self, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
        layer = self.layer
        if self.orders:
            qkvz = qkvz.index_select(1, self.orders[0])
            ba = ba.index_select(1, self.orders[1])
        D, (b, a) = layer.conv_dim // layer.tp_size, layer.split_ba(ba)
        qkv, z = qkvz[None, :, :D], qkvz[None, :, D:].unflatten(2, out.shape[1:])
        self.run(
            (qkv, z, a[None], b[None]),
            (layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight),
            out[None],
            key_heads=layer.num_k_heads // layer.tp_size,
            eps=layer.norm.eps,
            activation=layer.norm.activation,
            beta_activation="sigmoid" if layer.beta_scale == 1 else "twice_sigmoid",
        )


class Olmo(Qwen):
    has_batch_invariance = False


class Kimi(Mixer):
    @staticmethod
    def new_cache(ops: ModuleType, *sizes: int, **options: Any) -> Any:
        return ops.delta_cache(*sizes, **options, per_channel=True)

    @staticmethod
    def refusal(layer: Any) -> str | None:
        """Its convolution has a SiLU, whatever the model's activation."""
        return None if layer.gate_lower_bound is None else "its gate has a lower bound"

    def attach(self) -> None:
        super().attach()
        vllm.hook_kimi(self.layer, self.mix)

    def mix(self, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        layer = self.layer
        dt_bias = layer.dt_bias.view(out.shape[2:])
        self.run(
            (qkv[None], z[None], a, b),
            (layer.conv1d.weight[:, 0], layer.A_log, dt_bias, layer.o_norm.weight),
            out,
            key_heads=layer.local_num_heads,
            eps=layer.o_norm.eps,
            activation=layer.o_norm.activation,
        )


class Mamba2(Mixer):
    operation = "ssd_mixer"

    @staticmethod
    def new_cache(ops: ModuleType, *sizes: int, **options: Any) -> Any:
        return ops.ssd_cache(*sizes, **options)

    @staticmethod
    def refusal(layer: Any) -> str | None:
        if not layer.use_rms_norm:
            return "it has no norm"
        if layer.norm.n_groups % layer.tp_size:
            return f"a group of its norm spans {layer.tp_size} ranks"
        return Mixer.refusal(layer)

    def attach(self) -> None:
        super().attach()
        vllm.hook_mamba2(self.layer, self.mix)

    def mix(self, projected: Tensor, out: Tensor) -> None:
        layer = self.layer
        widths = layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size
        z, xBC, dt = projected[None].split(widths, 2)
        convolution = layer.conv1d.weight[:, 0], layer.conv1d.bias
        self.run(
            (xBC, z, dt),
            (*convolution, layer.A, layer.D, layer.dt_bias, layer.norm.weight),
            out[None],
            groups=layer.n_groups // layer.tp_size,
            eps=layer.norm.variance_epsilon,
        )
