"""Makes Triton's interpreter compute what a GPU does. Imported in that mode alone.

As shipped, it does bf16 arithmetic on the raw bits, truncates where a GPU rounds, runs
every product at full precision, and in 3.6 cannot loop to a run-time bound under
numpy 2.4.
"""

import dataclasses
import threading
from typing import Any

import numpy as np
import triton.language as tl

from ..private_triton import Method, add_bf16_constants, replace, seam, wrap
from .language import mend_language

Handle, TOWARD_ZERO = seam("handle"), seam("toward zero")


def mend() -> Any:
    """Patch once a process. Returns the lock that all users of the interpreter share."""
    lock, shared = threading.RLock(), vars(seam("module"))
    if shared.setdefault("_kernfit_lock", lock) is lock:
        wrap("cast", _cast)
        wrap("float cast", _float_cast)
        for role in ("unary", "binary", "ternary", "fma"):
            wrap(role, _in_fp32)
        wrap("binary", _one_bit)
        wrap("all ones", _all_ones)
        wrap("dot", _dot)
        wrap("reduce", _reduce)
        wrap("scan", _scan)
        wrap("patch tensor", _index)
        add_bf16_constants(lambda value: _narrow(np.array([value])))
        precisions = {*seam("options").allowed_dot_input_precisions, "bf16x3"}
        options = dataclasses.replace(
            seam("options"),
            sanitize_overflow=False,
            allowed_dot_input_precisions=tuple(precisions),
        )
        replace("options", options)
    mend_language()
    return shared["_kernfit_lock"]


def _is_bf16(value: Any) -> bool:
    return isinstance(value, Handle) and value.dtype.scalar.name == "bf16"


def _round(values: Any) -> Any:
    """The nearest bf16 numbers, ties to even, as fp32."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    bits = (bits + (bits >> 16 & 1) + np.uint32(0x7FFF)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(values), np.float32("nan"), bits.view(np.float32))


def _narrow(values: Any) -> Any:
    return Handle((_round(values).view(np.uint32) >> 16).astype(np.uint16), tl.bfloat16)


def _widen(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(original: Method, builder: Any, value: Any, to: Any) -> Any:
    if to.scalar == tl.bfloat16:
        return _narrow(_widen(value).data)
    return original(builder, _widen(value), to)


def _float_cast(original: Method, builder: Any, value: Any, to: Any, mode: Any) -> Any:
    types = value.dtype.scalar, to.scalar
    rounds = mode != TOWARD_ZERO
    if rounds and all(it.primitive_bitwidth > 8 for it in types):
        return builder.cast_impl(value, to)
    return original(builder, value, to, mode)


def _in_fp32(original: Method, builder: Any, *args: Any) -> Any:
    if not any(map(_is_bf16, args)):
        result = original(builder, *args)
        # A comparison is labelled with its operands' type, and would be spread as that.
        return Handle(result.data, tl.int1) if result.data.dtype == bool else result
    data = original(builder, *map(_widen, args)).data
    return Handle(data, tl.int1) if data.dtype == bool else _narrow(data)


def _one_bit(original: Method, builder: Any, a: Any, b: Any, op: Any) -> Any:
    """A sum of two booleans wraps around."""
    wraps = (op is np.add or op is np.subtract) and a.data.dtype == bool
    return original(builder, a, b, np.not_equal if wraps else op)


def _all_ones(_: Method, builder: Any, type: Any) -> Any:
    """The original converts -1, which numpy refuses for an unsigned type."""
    return Handle(~np.zeros(1, seam("numpy dtype")(type)), type.scalar)


def _dot(
    original: Method, builder: Any, a: Any, b: Any, total: Any, mode: Any, *rest: Any
) -> Any:
    """Cut TF32 operands as the matrix units do, so that their error shows here."""
    if a.dtype.scalar == tl.float32 and mode.name == "TF32":
        keep = np.uint32(0xFFFFE000)
        cut = ((it.data.view(np.uint32) & keep).view(np.float32) for it in (a, b))
        a, b = (Handle(it, tl.float32) for it in cut)
    return original(builder, _widen(a), _widen(b), total, mode, *rest)


def _reduce(original: Method, reduction: Any, operand: Any) -> Any:
    def retype(tensor: Any, handle: Any) -> Any:
        block = tensor.type.is_block()
        kind = tensor.type.with_element_ty(handle.dtype) if block else handle.dtype
        return tl.tensor(handle, kind)

    if not _is_bf16(getattr(operand, "handle", None)):
        return original(reduction, operand)
    result = original(reduction, retype(operand, _widen(operand.handle)))
    return retype(result, _narrow(result.handle.data))


def _scan(_: Method, scan: Any, operands: Any) -> Any:
    """Scan by doubling, on whole tiles; the original visits each element in Python."""
    data = [np.moveaxis(it.handle.data, scan.axis, 0).copy() for it in operands]

    def tensors(arrays: list[Any]) -> list[Any]:
        pairs = zip(arrays, operands, strict=True)
        return [scan.to_tensor(array, it.dtype) for array, it in pairs]

    for level in range((len(data[0]) - 1).bit_length()):
        earlier = tensors([np.roll(array, 1 << level, 0) for array in data])
        combined = scan.combine_fn.fn(*earlier, *tensors(data))
        combined = combined if isinstance(combined, tuple) else (combined,)
        for array, it in zip(data, combined, strict=True):
            array[1 << level :] = it.handle.data[1 << level :]
    return tensors([np.moveaxis(array, 0, scan.axis) for array in data])


def _index(original: Method, tensor: Any, scope: Any) -> None:
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda it: int(it.handle.data.item()))
