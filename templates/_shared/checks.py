"""Argument checks that several operations share."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from .signature import Operand, Signature, Tensors

# Takes a call's inputs by name, and its facts.
ValueCheck = Callable[[Mapping[str, Any], Mapping[str, Any]], None]

PLAIN = frozenset([torch.Tensor, torch.nn.Parameter, type(None)])
# Keywords that change the result, or where it goes, in some function of FLA's.
MEANINGFUL = frozenset("""
    A_log allow_neg_eigval beta cp_context dt_bias g g_gamma gk gv head_first
    inplace_final_state lower_bound normalize num_accepted_tokens offsets out
    return_intermediate_states reverse ssm_state_indices state_v_first transpose_state_layout
    use_beta_sigmoid_in_kernel use_gate_in_kernel use_qk_l2norm_in_kernel
    """.split())


def resolved(
    operands: Sequence[Operand], tensors: Tensors, states: Sequence[str] = ()
) -> Tensors:
    """The tensors with lazy negation and conjugation applied, as kernels read memory.

    That makes a copy, so `states` stay as they are.
    """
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
    return [
        it if it is None or operand.name in states else it.resolve_conj().resolve_neg()
        for operand, it in zip(operands, tensors, strict=True)
    ]


def mergeable(tensor: torch.Tensor, end: int) -> torch.Tensor:
    """The tensor, or a copy if no one stride steps through its dimensions before `end`.

    A `reshape` and back would do as much, but ties `torch.export` to one length.
    """
    dims = list(zip(tensor.shape, tensor.stride(), strict=True))[:end]
    steps = [(size, stride) for size, stride in dims if size != 1]
    for (_, outer), (size, inner) in zip(steps, steps[1:], strict=False):
        if outer != size * inner:
            return tensor.contiguous()
    return tensor


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module may not have been imported."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "device_mesh")


def check_states(signature: Signature, tensors: Tensors) -> None:
    """Raise unless kernels can write each element of each state where it lies."""
    for operand, state in zip(signature.inputs, tensors, strict=False):
        if state is None or operand.name not in signature.states or not state.numel():
            continue
        label = operand.label
        if state.is_conj() or state.is_neg():
            raise ValueError(
                f"{label} is a lazily conjugated or negated view; expected a plain "
                "tensor, as it is changed in place"
            )
        extent = 1
        for stride, size in sorted(zip(state.stride(), state.shape, strict=True)):
            if size > 1 and stride < extent:
                raise ValueError(
                    f"{label} has shape {list(state.shape)} and strides "
                    f"{list(state.stride())}; expected elements that do not overlap, "
                    "as it is changed in place"
                )
            extent += (size - 1) * stride


def common_device(operands: Sequence[Operand], tensors: Tensors) -> torch.device:
    first, device = "", None
    for operand, it in zip(operands, tensors, strict=False):
        if it is None:
            continue
        if device is None:
            first, device = operand.label, it.device
        elif it.device != device:
            raise ValueError(
                f"{operand.label} is on {it.device}; expected {device}, where {first} is"
            )
    assert device is not None
    return device


def number(name: str, value: object) -> float:
    if not isinstance(value, (float, Real)):  # the first test is the faster
        raise TypeError(f"{name} is {type(value).__name__}; expected a number")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int) and not (isinstance(value, Real) and value in (0, 1)):
        raise TypeError(f"{name} is {type(value).__name__}; expected True or False")
    return bool(value)


def refuse(**arguments: object) -> None:
    """Raise if another library's argument is given that we cannot honour."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name} is given, which kernfit does not support"
            )


def values_first(state_v_first: bool, keywords: dict[str, Any]) -> bool:
    """FLA's `state_v_first`, or its older name, which this takes out of `keywords`."""
    if "transpose_state_layout" not in keywords:
        return state_v_first
    if state_v_first:
        raise ValueError(
            "state_v_first and transpose_state_layout are both given; expected one"
        )
    return keywords.pop("transpose_state_layout")


def refuse_unknown(keywords: dict[str, Any]) -> None:
    """Raise on leftover `**kwargs`, where the other library would too."""
    if keywords:
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(keywords))}")


def pass_over(keywords: dict[str, Any]) -> None:
    """Ignore leftover `**kwargs` as the other library does, unless one would change the result."""
    for name, value in keywords.items():
        if name in MEANINGFUL and value is not False:
            refuse(**{name: value})


def value_checks(
    signature: Signature, own: Mapping[str, ValueCheck]
) -> list[tuple[int, ValueCheck]]:
    """For `KERNFIT_CHECK`: an input's place, and its check."""
    states = [it for it in signature.inputs if it.name in signature.states]

    def along(check: Callable[..., None], it: Operand, size: str) -> ValueCheck:
        return lambda tensors, facts: check(
            tensors[it.name], facts[size], it.label, size
        )

    checks: list[tuple[int, ValueCheck]] = []
    for index, it in enumerate(signature.inputs):
        if size := signature.offsets.get(it.name):
            checks.append((index, along(check_offsets, it, size)))
        size = signature.slots.get(it.name)
        if size and any(size in state.dims for state in states):
            checks.append((index, along(check_slots, it, size)))
        if it.name in own:
            checks.append((index, own[it.name]))
    return checks


def values_of(integers: torch.Tensor) -> list[int]:
    """Read a tensor on the host. That synchronizes, so inside a graph it returns no values."""
    capturing = integers.is_cuda and torch.cuda.is_current_stream_capturing()
    return [] if capturing else integers.tolist()


def check_slots(slots: torch.Tensor, rows: int, label: str, _: str) -> None:
    seen: dict[int, int] = {}
    for index, slot in enumerate(values_of(slots)):
        if 0 <= slot < rows and seen.setdefault(slot, index) != index:
            raise ValueError(
                f"{label}[{index}] is {slot}, as {label}[{seen[slot]}] is; "
                "expected distinct slots, as their rows are changed in place"
            )


def check_offsets(
    offsets: torch.Tensor, length: int, label: str = "offsets", size: str = "the length"
) -> None:
    previous = 0
    for index, offset in enumerate(values_of(offsets)):
        if not previous <= offset <= length:
            raise ValueError(
                f"{label}[{index}] is {offset}; expected {previous} to {length}, "
                f"as offsets never decrease and stay within {size}"
            )
        previous = offset
