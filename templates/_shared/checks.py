"""Argument checks that several operations share."""

from collections.abc import Callable, Sequence
from numbers import Real

import torch

from .signature import Operand, Signature, Tensors


def resolved(operands: Sequence[Operand], tensors: Tensors) -> Tensors:
    """The tensors with lazy negation and conjugation applied, as kernels read memory."""
    for operand, it in zip(operands, tensors, strict=True):
        if it is None and operand.when:
            continue
        if not isinstance(it, torch.Tensor):
            raise TypeError(
                f"{operand.label} is {type(it).__name__}; expected a tensor"
            )
        if it.layout != torch.strided or it.is_nested:
            kind = "nested" if it.is_nested else it.layout
            raise TypeError(f"{operand.label} is a {kind} tensor; expected a dense one")
    return [it if it is None else it.resolve_conj().resolve_neg() for it in tensors]


def common_device(operands: Sequence[Operand], tensors: Tensors) -> torch.device:
    pairs = zip(operands, tensors, strict=False)
    (first, device), *others = ((a.label, b.device) for a, b in pairs if b is not None)
    for name, other in others:
        if other != device:
            raise ValueError(
                f"{name} is on {other}; expected {device}, where {first} is"
            )
    return device


def number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {type(value).__name__}; expected a number")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int) and not (isinstance(value, Real) and value in (0, 1)):
        raise TypeError(f"{name} is {type(value).__name__}; expected True or False")
    return bool(value)


def value_checks(
    signature: Signature,
) -> list[tuple[int, Callable[..., None], str, str]]:
    """For `KERNFIT_CHECK`: an input's place, its check, its label and its size."""
    return [
        (index, check_offsets, it.label, signature.offsets[it.name])
        for index, it in enumerate(signature.inputs)
        if it.name in signature.offsets
    ]


def check_offsets(
    offsets: torch.Tensor, length: int, label: str = "offsets", size: str = "the length"
) -> None:
    """Raise on malformed offsets. This waits for the GPU, which a graph cannot do."""
    if offsets.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    previous = 0
    for index, offset in enumerate(offsets.tolist()):
        if not previous <= offset <= length:
            raise ValueError(
                f"{label}[{index}] is {offset}; expected {previous} to {length}, "
                f"as offsets never decrease and stay within {size}"
            )
        previous = offset
