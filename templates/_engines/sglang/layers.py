"""SGLang's recurrent layers: their own projections, around one of our mixers.

Weights are looked up at each call, as an update or a LoRA may replace them.
"""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import private_sglang as sglang

SILU = ("silu", "swish")


class Mixer(ABC):
    """Its `tokens` are the operation's inputs that start with `[1, T]`. The second is the gate."""

    operation: str

    def __init__(self, layer: Any, ops: ModuleType) -> None:
        self.layer, self.ops = layer, ops

    @abstractmethod
    def flaw(self) -> str | None:
        """What the layer does that the operation cannot."""

    @abstractmethod
    def blank_cache(self, **keywords: Any) -> Any:
        """One row of the right sizes."""

    @abstractmethod
    def __call__(self, tokens: tuple[Tensor, ...], **keywords: Any) -> Tensor: ...

    def conv_state(self, pool: Tensor) -> Tensor:
        """SGLang's pool as `[slots, D, W - 1]`."""
        return pool

    def _mix(self, layer_id: int, batch: Any, *tokens: Tensor) -> Tensor:
        """From `[T, ...]` to the input of the last projection."""
        lines = tuple(it[None] for it in tokens)
        y = sglang.recurrent_backend().mix(self, layer_id, batch, lines)
        return y[0].flatten(1)


class _Delta(Mixer):
    """Its `forward` takes the place of the layer's."""

    operation, per_channel = "gated_delta_mixer", False

    @abstractmethod
    def _parts(self) -> tuple[Any, Any]:
        """The convolution and the norm."""

    def flaw(self) -> str | None:
        attention, (_, norm) = self.layer.attn, self._parts()
        if attention.activation not in SILU:
            return f"its convolution's activation is {attention.activation}"
        if norm.activation not in (*SILU, "sigmoid"):
            return f"its gate's activation is {norm.activation}"
        if getattr(self.layer.config, "gdn_round_beta_to_input_dtype", False):
            return "its config sets gdn_round_beta_to_input_dtype"
        return None

    def blank_cache(self, **keywords: Any) -> Any:
        it, (convolution, _) = self.layer.attn, self._parts()
        return self.ops.delta_cache(
            1,
            it.num_k_heads,
            it.num_v_heads,
            it.head_k_dim,
            it.head_v_dim,
            width=convolution.weight.shape[-1],
            per_channel=self.per_channel,
            **keywords,
        )

    def __call__(self, tokens: tuple[Tensor, ...], **keywords: Any) -> Tensor:
        layer, (convolution, norm) = self.layer, self._parts()
        return self.ops.gated_delta_mixer(
            *tokens,
            convolution.weight.squeeze(1),
            layer.A_log.view(-1),
            layer.dt_bias.view(tokens[2].shape[2:]),
            norm.weight,
            key_heads=layer.attn.num_k_heads,
            eps=norm.eps,
            activation=norm.activation,
            **keywords,
        )


class Qwen3_5(_Delta):
    def _parts(self) -> tuple[Any, Any]:
        return self.layer.conv1d, self.layer.norm

    def _split(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        sizes = self.layer.attn
        qkv, z = qkvz.split([2 * sizes.k_dim + sizes.v_dim, sizes.v_dim], 1)
        return qkv, z.unflatten(1, (sizes.num_v_heads, -1)), *ba.chunk(2, 1)

    def forward(self, hidden_states: Tensor, forward_batch: Any) -> Tensor:
        layer = self.layer
        qkv, z, b, a = self._split(*sglang.qwen_projections(layer, hidden_states))
        y = self._mix(layer.attn.layer_id, forward_batch, qkv, z, a, b)
        return layer.out_proj(y)[0]


class Qwen3Next(Qwen3_5):
    def _split(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        return sglang.ungroup_qwen3_next(self.layer, qkvz, ba)


class Kimi(_Delta):
    per_channel = True

    def _parts(self) -> tuple[Any, Any]:
        return self.layer.qkv_conv1d, self.layer.o_norm

    def conv_state(self, pool: Tensor) -> Tensor:
        return pool.mT

    def forward(
        self,
        hidden_states: Tensor,
        positions: Tensor,
        forward_batch: Any,
        zero_allocator: Any,
    ) -> Tensor:
        layer = self.layer
        fused = layer.do_fuse_qkvbfg
        project = layer.forward_qkvbfg_fused if fused else layer.forward_qkvbfg
        qkv, b, *gates = project(hidden_states)
        a, z = (it.unflatten(1, (-1, layer.head_dim)) for it in gates)
        y = self._mix(layer.attn.layer_id, forward_batch, qkv, z, a, b)
        return layer.o_proj(y)[0]


class Mamba2(Mixer):
    """Models call this layer through their backend, which calls `forward`."""

    operation = "ssd_mixer"

    def flaw(self) -> str | None:
        layer = self.layer
        if layer.activation not in SILU:
            return f"its convolution's activation is {layer.activation}"
        if not layer.use_rms_norm:
            return "its Mamba-2 layers have no norm"
        if layer.norm.n_groups % layer.tp_size:
            return f"a group of its norm spans ranks under --tp-size {layer.tp_size}"
        return None

    def blank_cache(self, **keywords: Any) -> Any:
        it = self.layer
        return self.ops.ssd_cache(
            1,
            it.n_groups // it.tp_size,
            it.num_heads // it.tp_size,
            it.ssm_state_size,
            it.head_dim,
            width=it.conv1d.weight.shape[-1],
            **keywords,
        )

    def __call__(self, tokens: tuple[Tensor, ...], **keywords: Any) -> Tensor:
        it = self.layer
        return self.ops.ssd_mixer(
            *tokens,
            it.conv1d.weight.squeeze(1),
            it.conv1d.bias,
            it.A,
            it.D,
            it.dt_bias,
            it.norm.weight,
            groups=it.n_groups // it.tp_size,
            eps=it.norm.variance_epsilon,
            **keywords,
        )

    def forward(
        self, hidden_states: Tensor, layer_id: int, batch: Any, scales: Tensor | None
    ) -> Tensor:
        it = self.layer
        projected = it.in_proj(hidden_states)[0]
        if scales is not None:
            projected = (projected * scales).to(projected.dtype)
        sizes = it.intermediate_size, it.conv_dim, it.num_heads
        z, xBC, dt = torch.split(projected, [n // it.tp_size for n in sizes], 1)
        return it.out_proj(self._mix(layer_id, batch, xBC, z, dt))[0]


MIXERS: dict[str, type[Qwen3_5 | Kimi | Mamba2]] = {
    sglang.QWEN3_5: Qwen3_5,
    sglang.QWEN3_NEXT: Qwen3Next,
    sglang.KIMI: Kimi,
    sglang.MAMBA2: Mamba2,
}
