"""The allocations and launches of one kind of call, worked out once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
import triton.language as tl

from ..assumptions import Facts
from ..signature import MAX_OFFSET, Operand, Result, Signature
from .gpu import Gpu

# Kernels see a complex number as one 64-bit word.
TRITON_DTYPES = {
    "float32": tl.float32,
    "float16": tl.float16,
    "bfloat16": tl.bfloat16,
    "bool": tl.int1,
    "int16": tl.int16,
    "int32": tl.int32,
    "int64": tl.int64,
    "complex64": tl.uint64,
}
TORCH_DTYPES = {it: getattr(torch, name) for name, it in TRITON_DTYPES.items()}
TORCH_DTYPES[tl.uint64] = torch.uint64
_INTEGERS = torch.bool, torch.int32, torch.int64


class DoesNotFit(RuntimeError):
    """This variant cannot serve the call on this GPU; the next one may."""


# Neither of these is ever changed, but a frozen class is slow to make.
@dataclass(unsafe_hash=True, slots=True)
class Buffer:
    """Stands for a tensor in a plan: an input, a result or a part of the workspace.

    `operand` counts through the inputs, the given tensors, the results, then the workspace.
    `offset` is in bytes from that tensor's start. On AMD a tensor that spans less than 2 GB
    is `narrow`, which lets Triton use buffer loads.
    """

    operand: int
    dtype: torch.dtype
    aligned: bool = True
    offset: int = 0
    nbytes: int = 0
    narrow: bool = False

    def data_ptr(self) -> int:
        """An address with this buffer's alignment, which is all that Triton reads."""
        return 0 if self.aligned else self.dtype.itemsize


@dataclass(slots=True)
class Launch:
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]
    fine_grain: bool


def _span(operand: Operand, values: Facts, facts: Facts) -> int:
    """No fewer than the elements from a tensor's first to its last."""
    sizes = [values[dim] for dim in operand.dims]
    strides = [facts.get(f"{operand.name}_stride_{it}") for it in operand.dims]
    if all(it is None for it in strides):  # as it is contiguous
        return prod(sizes)
    return 1 + sum((n - 1) * (it or 0) for n, it in zip(sizes, strides, strict=True))


class _StandIns:
    """The values that launch code can name, for calls of one operation on one GPU."""

    def __init__(self, signature: Signature, gpu: Gpu) -> None:
        self.operands = [*signature.inputs, *signature.given, *signature.outputs]
        indices = {*signature.offsets, *signature.slots}
        self.lines = {it.dims for it in signature.inputs if it.name in indices}
        self.is_amd, self.capability = gpu.is_amd, gpu.cuda_capability
        self.defaults = signature.placeholders() | vars(gpu)
        self.defaults["cuda_capability"] = self.capability
        deciding: list[str] = []
        for name, dims, dtype, when, _ in self.operands:
            self.defaults |= {f"{name}_stride_{dim}": 0 for dim in dims}
            deciding += filter(None, (dtype, when, f"{name}_aligned"))
        self.deciding = list(dict.fromkeys(deciding))
        self.buffers: dict[Hashable, dict[str, Buffer | None]] = {}

    def of(self, facts: Facts) -> dict[str, Any]:
        values = {**self.defaults, **facts}
        key = tuple(map(values.get, self.deciding))
        if key not in self.buffers:
            self.buffers[key] = {
                it.name: self._buffer(operand, values)
                for operand, it in enumerate(self.operands)
            }
        values |= self.buffers[key]
        for it in self.operands if self.is_amd else ():
            if buffer := values[it.name]:
                nbytes = _span(it, values, facts) * buffer.dtype.itemsize
                values[it.name] = replace(buffer, narrow=nbytes <= MAX_OFFSET)
        return values

    def _buffer(self, operand: int, values: Facts) -> Buffer | None:
        name, dims, dtype, when, _ = self.operands[operand]
        if when and not values[when]:
            return None
        element = TORCH_DTYPES[TRITON_DTYPES[values.get(dtype, dtype)]]
        # Servers pass any slice of their integers for each sequence, so one compilation must serve all.
        is_line = dims in self.lines and element in _INTEGERS
        aligned = values.get(f"{name}_aligned", True) and not is_line
        return Buffer(operand, element, aligned)


_stand_ins = functools.cache(_StandIns)


@dataclass(init=False, repr=False, eq=False)
class Plan:
    """Runs a variant's `launch` function on stand-ins, and keeps what it asks for."""

    results: Sequence[Result | None]
    gpu: Gpu
    signature: Signature
    module: str
    launches: list[Launch]
    workspace: int
    slabs: int

    def __init__(
        self,
        launch: Callable[..., None],
        signature: Signature,
        facts: Facts,
        results: Sequence[Result | None],
        gpu: Gpu,
    ) -> None:
        self.results, self.gpu = results, gpu
        self.signature, self.module = signature, launch.__module__
        self.launches = []
        self.workspace, self.slabs = 0, 1
        self._stand_ins = _stand_ins(signature, gpu)
        values = self._stand_ins.of(facts)
        if self._writes(values):
            parameters = launch.__code__.co_varnames[1 : launch.__code__.co_argcount]
            launch(
                self,
                *[
                    TRITON_DTYPES.get(it, it) if isinstance(it, str) else it
                    for it in map(values.__getitem__, parameters)
                ],
            )

    def _writes(self, values: Facts) -> bool:
        """Whether any result or state has an element."""
        for result in self.results:
            if result and prod(result.shape):
                return True
        return any(
            prod(values[dim] for dim in it.dims)
            for it in self.signature.inputs
            if it.name in self.signature.states and values[it.name]
        )

    def scratch(self, shape: Sequence[int], dtype: tl.dtype, bits: int = 64) -> Buffer:
        """An uninitialized contiguous tensor that lives for one call."""
        if bits == 32 and prod(shape) > MAX_OFFSET:
            raise DoesNotFit
        element = TORCH_DTYPES[dtype]
        nbytes = prod(shape) * element.itemsize
        narrow = self._stand_ins.is_amd and nbytes <= MAX_OFFSET
        aligned = tuple(shape) != (0,)  # which stands in for an absent line of integers
        buffer = Buffer(
            len(self._stand_ins.operands),
            element,
            aligned,
            self.workspace,
            nbytes,
            narrow,
        )
        self.workspace += nbytes + -nbytes % 256
        return buffer

    def run(
        self,
        kernel: Any,
        programs: int,
        *args: Any,
        fine_grain: bool = False,
        **options: Any,
    ) -> None:
        """Launch on a grid of one axis, as the other two stop at 65,535."""
        if programs > MAX_OFFSET:
            raise ValueError(f"this call needs {programs} programs; a grid holds 2^31")
        if programs:
            if not self.gpu.architecture.startswith("sm_"):
                options.pop("maxnreg", None)
            if self._stand_ins.capability < 90:
                options.pop("launch_pdl", None)
                options.pop("num_ctas", None)
            options["enable_fp_fusion"] = True
            self.launches.append(Launch(kernel, programs, args, options, fine_grain))
