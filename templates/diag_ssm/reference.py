"""The truth for `diag_ssm`, and inputs that it is promised on."""

import math
from typing import Any

import torch
from torch import Tensor

from kernfit.harness.states import gathered, padding, scatter


def reference(
    u: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    precision: str = "split",
    state: Tensor | None = None,
    slots: Tensor | None = None,
) -> Any:
    """By the closed form: y is u convolved with the response to one impulse."""
    if state is not None:
        first = gathered(state, slots)
        y, final = reference(
            u, A, B, C, D, initial_state=first, output_final_state=True
        )
        scatter(state, slots, final)
        for i in padding(state, slots):
            y[i], final[i] = 0, 0
        return (y, final) if output_final_state else y

    (H, N), L = A.shape, u.shape[-1]
    u = u.expand(H, L) if u.ndim == 1 else u
    A, B, C = (it.to((A + B + C).dtype) for it in (A, B, C))
    side = math.isqrt(L) + 1
    ys, states = [u[..., :0, :]], [A.new_zeros(*u.shape[:-2], 0, N)]
    step = max(1, 2**22 // max(1, N * side))
    for heads in (slice(h, h + step) for h in range(0, H, step)):
        a, b, c, signal = A[heads], B[heads], C[heads], u[..., heads, :]
        fine = _powers(a, side + 1)  # a ** (side * i + j) is coarse[i] * fine[j]
        fine, coarse = fine[..., :side], _powers(fine[..., side], side)
        response = _decaying(b * c, coarse, fine)[..., :L]
        size = 2 * L + 2
        spectrum = torch.fft.rfft(response, size) if signal.numel() else None
        y = signal if spectrum is None else _convolved(signal, spectrum, size)
        if initial_state is not None:
            start = initial_state[..., heads, :]
            y = y + _decaying(start * a * c, coarse, fine)[..., :L]
        ys.append(y)
        if output_final_state:
            past = torch.nn.functional.pad(signal.flip(-1), (0, side * side - L))
            past = past.unflatten(-1, (side, side)).to(a.dtype)
            x = b * (torch.einsum("...hij,hnj->...hni", past, fine) * coarse).sum(-1)
            if initial_state is not None:
                x = x + start * coarse[..., L // side] * fine[..., L % side]
            states.append(x)
    y = torch.cat(ys, -2)
    y = y if D is None else y + D[:, None] * u
    return (y, torch.cat(states, -2)) if output_final_state else y


def _powers(a: Tensor, count: int) -> Tensor:
    powers = [torch.ones_like(a)]
    while len(powers) < count:
        powers.append(powers[-1] * a)
    return torch.stack(powers, -1)


def _decaying(weights: Tensor, coarse: Tensor, fine: Tensor) -> Tensor:
    """The real part of the sum of weights * a ** t, for t = 0, 1, ..."""
    return ((weights[..., None] * coarse).mT @ fine).real.flatten(-2)


def _convolved(signal: Tensor, spectrum: Tensor, size: int) -> Tensor:
    full = torch.fft.irfft(torch.fft.rfft(signal, size) * spectrum, size)
    return full[..., : signal.shape[-1]]


def fill(case: Any) -> dict[str, Tensor]:
    """Memories from one step to thousands, with either sign or any phase."""
    size = (-(10 ** (-3.5 * torch.rand(case.H, case.N)))).exp()
    if case.is_complex:
        return {"A": torch.polar(size, 6.3 * torch.rand_like(size))}
    return {"A": torch.where(torch.rand_like(size) < 0.2, -size, size)}


def arguments(case: Any) -> dict[str, Any]:
    same = "u A B C D precision".split()
    return {name: getattr(case, name) for name in same} | {
        "initial_state": case.initial,
        "state": case.pool,
        "slots": case.homes,
        "output_final_state": case.final_state,
    }
