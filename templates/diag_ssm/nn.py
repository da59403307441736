"""The diagonal state-space layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._shared.layers import assign, blank, count
from .op import diag_ssm

__all__ = ["S4D"]

Coefficients = tuple[Tensor, Tensor, Tensor, Tensor]
STEPS = 0.001, 0.1


class S4D(nn.Module):
    """`dx/dt = A * x + u` and `y = 2 * Re(sum(C * x)) + D * u`, for each channel.

    A channel has `d_state / 2` complex modes, each standing for a conjugate pair, and a
    learned step. Every parameter is real: `A` is `-exp(log_A_real) + i * A_imag`, and
    `C` ends in a dimension for its two parts.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self.d_model = count("d_model", d_model)
        self.d_state = count("d_state", d_state)
        if d_state % 2:
            raise ValueError(f"d_state is {d_state}; expected an even number")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device=device))

        self.log_dt = parameter(d_model)
        self.log_A_real = parameter(d_model, d_state // 2)
        self.A_imag = parameter(d_model, d_state // 2)
        self.C = parameter(d_model, d_state // 2, 2)
        self.D = parameter(d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Mode `n` starts at `-0.5 + i * pi * n`; steps are uniform in their log."""
        modes = torch.arange(self.d_state // 2, device=self.A_imag.device)
        assign(
            self,
            log_dt=blank(self.log_dt).uniform_(math.log(STEPS[0]), math.log(STEPS[1])),
            log_A_real=blank(self.log_A_real).fill_(math.log(0.5)),
            A_imag=blank(self.A_imag).copy_(math.pi * modes.float()),
            C=blank(self.C).normal_(std=0.5**0.5),
            D=blank(self.D).normal_(),
        )

    def discretize(self) -> Coefficients:
        """`diag_ssm`'s `A`, `B`, `C` and `D` by zero-order hold, in fp32.

        The arithmetic is real, which `torch.compile` can fuse.
        """
        dt = self.log_dt.float().exp()[:, None]
        real, imag = -self.log_A_real.float().exp(), self.A_imag.float()
        decay, angle = dt * real, dt * imag
        size, cos = decay.exp(), angle.cos()
        # x + iy = exp(dt * A) - 1, without the cancellation of a small step.
        x = decay.expm1() * cos - 2 * (angle / 2).sin().square()
        y = size * angle.sin()
        norm = real.square() + imag.square()
        A = _complex(size * cos, y)
        B = _complex((x * real + y * imag) / norm, (y * real - x * imag) / norm)
        return A, B, _complex(*(2 * self.C.float()).unbind(-1)), self.D.float()

    def forward(
        self,
        u: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
    ) -> Any:
        """`y` for `u`, both `[batch, d_model, L]`, or `(y, state)` if asked."""
        self._check(u, "batch", "d_model", "L")
        return diag_ssm(
            u,
            *self.discretize(),
            initial_state=initial_state,
            output_final_state=output_final_state,
        )

    def step(
        self,
        u: Tensor,
        state: Tensor | None = None,
        coefficients: Coefficients | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`(y, state)` after one token, `[batch, d_model]`.

        A state is complex64 `[batch, d_model, d_state / 2]`, and starts at zero. A loop
        saves time by calling `discretize` once and passing its `coefficients`.
        """
        self._check(u, "batch", "d_model")
        if state is None:
            state = u.new_zeros(*u.shape, self.d_state // 2, dtype=torch.complex64)
        y, final = diag_ssm(
            u[..., None],
            *(coefficients or self.discretize()),
            initial_state=state,
            output_final_state=True,
        )
        return y[..., 0], final

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, d_state={self.d_state}"

    def _check(self, u: Tensor, *dims: str) -> None:
        if not isinstance(u, Tensor):
            raise TypeError(f"u is {type(u).__name__}; expected a tensor")
        if u.ndim != len(dims) or u.shape[1] != self.d_model:
            raise ValueError(
                f"u has shape {list(u.shape)}; expected [{', '.join(dims)}] "
                f"with d_model = {self.d_model}"
            )


def _complex(real: Tensor, imag: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imag], -1))
