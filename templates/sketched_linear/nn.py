"""A linear layer that keeps sketches of its weight."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from .._shared.layers import assign, blank, count
from .op import sketched_linear

__all__ = ["SKLinear"]


class SKLinear(nn.Module):
    """An unbiased low-rank estimate of `nn.Linear`, with Panther's checkpoint format.

    `U1s` and `U2s` are fixed random signs over `sqrt(low_rank)`. `S1s` and `S2s` are
    learned, and start as sketches of `W_init`, `[out_features, in_features]`, whose
    dtype and device are the defaults.
    """

    U1s: Tensor
    U2s: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_terms: int,
        low_rank: int,
        W_init: Tensor | None = None,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self.in_features = count("in_features", in_features)
        self.out_features = count("out_features", out_features)
        self.num_terms = count("num_terms", num_terms)
        self.low_rank = count("low_rank", low_rank)
        if isinstance(W_init, Tensor):
            dtype = dtype or (W_init.dtype if W_init.is_floating_point() else None)
            device = W_init.device if device is None else device

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.S1s = nn.Parameter(empty(num_terms, in_features, low_rank))
        self.S2s = nn.Parameter(empty(num_terms, low_rank, out_features))
        self.register_buffer("U1s", empty(num_terms, low_rank, out_features))
        self.register_buffer("U2s", empty(num_terms, in_features, low_rank))
        self.register_parameter(
            "bias", nn.Parameter(empty(out_features)) if bias else None
        )
        self.reset_parameters(W_init)

    @classmethod
    def from_linear(cls, linear: nn.Linear, num_terms: int, low_rank: int) -> Self:
        """Sketch `linear`'s weight and copy its bias. What was frozen stays so."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is {type(linear).__name__}; expected an nn.Linear")
        sizes = linear.in_features, linear.out_features, num_terms, low_rank
        layer = cls(*sizes, linear.weight, linear.bias is not None)
        layer.requires_grad_(linear.weight.requires_grad)
        if layer.bias is not None:
            layer.bias.detach().copy_(linear.bias.detach())
            layer.bias.requires_grad_(linear.bias.requires_grad)
        return layer.train(linear.training)

    @torch.no_grad()
    def reset_parameters(self, W_init: Tensor | None = None) -> None:
        """Draw new signs, and sketch `W_init` or a weight drawn as `nn.Linear`'s is."""
        shape, bound = [self.out_features, self.in_features], self.in_features**-0.5
        S1s, S2s, U1s, U2s = map(blank, (self.S1s, self.S2s, self.U1s, self.U2s))
        if W_init is None:
            W_init = S1s.new_empty(shape).uniform_(-bound, bound)
        elif not isinstance(W_init, Tensor):
            raise TypeError(f"W_init is {type(W_init).__name__}; expected a tensor")
        elif list(W_init.shape) != shape:
            raise ValueError(
                f"W_init has shape {list(W_init.shape)}; "
                f"expected [out_features, in_features] = {shape}"
            )
        for signs in (U1s, U2s):
            signs.bernoulli_().mul_(2).sub_(1).mul_(self.low_rank**-0.5)
        W = W_init.T.to(S1s.device, torch.float32)
        for term in range(self.num_terms):
            S1s[term] = W @ U1s[term].T.float()
            S2s[term] = U2s[term].T.float() @ W
        assign(self, S1s=S1s, S2s=S2s, U1s=U1s, U2s=U2s)
        if self.bias is not None:
            assign(self, bias=blank(self.bias).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        """From `[..., in_features]` to `[..., out_features]`."""
        return sketched_linear(x, self.S1s, self.S2s, self.U1s, self.U2s, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_terms={self.num_terms}, low_rank={self.low_rank}, "
            f"bias={self.bias is not None}"
        )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Take a bias of `[1, out]` too. `state_dict` is a copy of the caller's."""
        bias = state_dict.get(f"{prefix}bias")
        if isinstance(bias, Tensor) and bias.shape == (1, self.out_features):
            state_dict[f"{prefix}bias"] = bias[0]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
