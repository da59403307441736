"""The states of a mixer in a server: for each row, a checkpoint and a journal of the tokens since."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .checks import flag
from .journal import (
    COUNT,
    DRAFTED,
    ENTRIES,
    FIELDS,
    INPUT_PLACE,
    IS_EXACT,
    KEY_PLACE,
    KEY_RING,
    SHORT,
    input_ring,
)
from .recurrences import FLOATS

Indices = Tensor | Sequence[int]


def to_planes(values: Tensor) -> tuple[Tensor, Tensor]:
    """As the kernels cut fp32: its rounding to bf16, and the int16 that restores its bits."""
    bits = values.float().view(torch.int32).masked_fill(values.isnan(), 0x7FC00000)
    return ((bits + 0x8000) >> 16).short().view(torch.bfloat16), bits.short()


def from_planes(high: Tensor, low: Tensor) -> Tensor:
    return ((high.view(torch.int16).int() << 16) + low).view(torch.float32)


@dataclass(frozen=True, eq=False)
class Cache:
    """Each of `tensors` has the rows first. All zeros is an empty state."""

    tensors: tuple[Tensor, ...]
    width: int
    max_drafts: int

    def on(self, tensors: Sequence[Tensor]) -> "Cache":
        """A cache like this one on other memory, with any number of rows and any strides."""
        found, expected = (
            [(it.dtype, *it.shape[1:]) for it in each]
            for each in (tensors, self.tensors)
        )
        if found != expected or len({len(it) for it in tensors}) != 1:
            shapes = [(it.dtype, *it.shape) for it in tensors]
            raise ValueError(
                f"tensors are {shapes}; expected as many rows in each, of {expected}"
            )
        return replace(self, tensors=tuple(tensors))

    @torch.no_grad()
    def read(
        self, slots: Indices, accepted: Indices | None = None
    ) -> tuple[Tensor, Tensor]:
        """`conv_state`, `[slots, D, width - 1]`, and the fp32 `state`. Those of padding are zero.

        The last call's drafts count as accepted, unless `accepted` says how many do.
        """
        slots, live = self._rows(slots)
        inputs, high, low, keys, writes, decays, cursors = (
            it[slots.where(live, 0)] for it in self.tensors
        )
        cursor = cursors[:, 0].long()
        count, rejected = cursor[:, COUNT].clamp(0, ENTRIES), torch.zeros_like(slots)
        if accepted is not None:
            standing = torch.as_tensor(accepted, device=slots.device).clamp(min=0)
            rejected = (cursor[:, DRAFTED].minimum(count) - standing).clamp(min=0)
        count = count - rejected
        position, place = (cursor[:, it] - rejected for it in (KEY_PLACE, INPUT_PLACE))
        is_exact = cursor[:, IS_EXACT, None, None, None] != 0
        keys = from_planes(*keys.unbind(1))
        writes = from_planes(writes[:, 0], writes[:, -1] * is_exact)

        def last(ring: Tensor, first: Tensor, length: int) -> Tensor:
            """Of `[slots, places, ...]`, so many places from the `first` on."""
            places = first[:, None] + torch.arange(length, device=ring.device)
            rows = torch.arange(len(ring), device=ring.device)[:, None]
            return ring[rows, places % ring.shape[1]]

        conv_state = last(inputs, place - self.width + 1, self.width - 1).mT
        keys = last(keys.transpose(1, 2), position - count, ENTRIES).transpose(1, 2)
        keys = keys.repeat_interleave(high.shape[1] // keys.shape[1], 1)
        used = (torch.arange(ENTRIES, device=slots.device) < count[:, None])[
            :, None, :, None
        ]
        sums = decays.double().where(used, 0)
        total = last(sums.transpose(1, 2), (count - 1).clamp(min=0), 1).transpose(1, 2)
        faded = (keys * (total - sums).exp2()).where(used, 0)
        state = from_planes(high, low).mT * total.mT.exp2()
        state += faded.mT @ writes.double().where(used, 0)
        return (
            conv_state.where(live[:, None, None], 0).contiguous(),
            state.float().where(live[:, None, None, None], 0).contiguous(),
        )

    @torch.no_grad()
    def write(self, slots: Indices, conv_state: Tensor, state: Tensor) -> None:
        """The reverse of `read`. Of a longer `conv_state` it keeps the last inputs."""
        slots, live = self._rows(slots)
        inputs, high, low, *_, cursors = self.tensors
        kept, D = self.width - 1, inputs.shape[2]
        if (
            conv_state.ndim != 3
            or conv_state.shape[:2] != (len(slots), D)
            or conv_state.shape[2] < kept
        ):
            raise ValueError(
                f"conv_state has shape {list(conv_state.shape)}; "
                f"expected [{len(slots)}, {D}, {kept} or more]"
            )
        if state.shape != (expected := (len(slots), *high.mT.shape[1:])):
            raise ValueError(
                f"state has shape {list(state.shape)}; expected {list(expected)}"
            )
        rows = slots[live]
        inputs[rows, -kept:] = conv_state[live, :, -kept:].mT.to(inputs.dtype)
        high[rows], low[rows] = to_planes(state[live].mT)
        cursors[rows] = 0

    def _rows(self, slots: Indices) -> tuple[Tensor, Tensor]:
        """The slots, and which of them are no padding."""
        slots = torch.as_tensor(slots, device=self.tensors[0].device)
        if (
            slots.ndim != 1
            or slots.numel()
            and slots.dtype not in (torch.int32, torch.int64)
        ):
            raise ValueError(
                f"slots is {slots.dtype} of shape {list(slots.shape)}; "
                "expected a line of int32 or int64"
            )
        return slots.long(), (slots >= 0) & (slots < len(self.tensors[0]))


def new_cache(
    sizes: dict[str, int],
    width: int,
    per_channel: bool,
    dtype: torch.dtype,
    max_drafts: int,
    compact: bool,
    device: Any,
) -> Cache:
    """`sizes` are the rows, H, HV, K and V, under the caller's names for them."""
    limits = {name: (1, None) for name in sizes} | {
        "width": (2, 8),
        "max_drafts": (0, SHORT - 1),
    }
    for name, it in (sizes | {"width": width, "max_drafts": max_drafts}).items():
        least, most = limits[name]
        if not isinstance(it, int) or it < least or most and it > most:
            upper = f" to {most}" if most else ""
            raise ValueError(
                f"{name} is {it!r}; expected a whole number from {least}{upper}"
            )
    rows, H, HV, K, V = sizes.values()
    if HV % H:
        _, keys, values, *_ = sizes
        raise ValueError(f"{values} is {HV}; expected a multiple of the {H} {keys}")
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype}; expected float32, float16 or bfloat16")
    planes = 1 if flag("compact", compact) and dtype == torch.bfloat16 and K > 16 else 2
    rows_of = (
        (dtype, input_ring(width, max_drafts), 2 * H * K + HV * V),
        (torch.bfloat16, HV, V, K),
        (torch.int16, HV, V, K),
        (torch.int16, 2, H, KEY_RING, K),
        (torch.int16, planes, HV, ENTRIES, V),
        (torch.float32, HV, ENTRIES, K if per_channel else 1),
        (torch.int32, HV, len(FIELDS)),
    )
    tensors = (torch.zeros(rows, *it[1:], dtype=it[0], device=device) for it in rows_of)
    return Cache(tuple(tensors), width, max_drafts)
