"""Stands for a tensor whose sizes and strides may be traced."""

from collections.abc import Sequence
from math import prod
from typing import Any, NoReturn

import torch

from ..private_torch import outside_modes
from .integers import Untraceable


def _listed(numbers: Sequence[Any]) -> list[Any]:
    """Torch takes `f(2, 3)` and `f([2, 3])` alike."""
    nested = len(numbers) == 1 and isinstance(numbers[0], list | tuple)
    return list(numbers[0] if nested else numbers)


_Tensor: Any = torch.Tensor  # whose types the methods below do not follow


class View(_Tensor):
    """It has what an `op.py` needs to make views that start where their tensor does.

    It is a tensor only so that code which asks takes the same way. All else of one raises.
    The stride of a dimension of size 1 that a view adds is None, as no fact depends on it.
    """

    __slots__ = ("shape", "strides", "dtype", "device", "misalignment")
    layout, is_nested = torch.strided, False

    def __new__(cls, *_: Any) -> Any:
        with outside_modes():  # a dispatch mode would make a plain tensor
            return super().__new__(cls)

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[Any, ...],
        dtype: torch.dtype,
        device: torch.device,
        misalignment: int,
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.device, self.misalignment = device, misalignment

    def __getattribute__(self, name: str) -> Any:
        if name not in vars(View) and not name.startswith("__"):
            raise Untraceable(f"a stand-in has no {name}")
        return object.__getattribute__(self, name)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable("torch cannot read a stand-in")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def data_ptr(self) -> int:
        return self.misalignment

    def is_conj(self) -> bool:
        return False

    def detach(self) -> "View":
        return self

    is_neg, resolve_conj, resolve_neg = is_conj, detach, detach

    def contiguous(self) -> "View":
        if self.view(-1).strides[0] not in (None, 1):
            raise Untraceable("this makes a copy")
        return self

    def to(self, dtype: torch.dtype) -> "View":
        if dtype != self.dtype:
            raise Untraceable("this makes a copy")
        return self

    def permute(self, *order: Any) -> "View":
        dims = self._dims()
        return self._with([dims[it] for it in _listed(order)])

    def squeeze(self, dim: int) -> "View":
        dims = self._dims()
        return self._with(dims) if dims and dims.pop(dim)[0] == 1 else self

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "View":
        dim %= self.ndim
        return self.view(*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def expand(self, *shape: Any) -> "View":
        sizes = _listed(shape)
        dims = [(1, None)] * (len(sizes) - self.ndim) + self._dims()
        for at, size in enumerate(sizes):
            if size != dims[at][0] and size != -1:
                if dims[at][0] != 1 or size < 0:
                    raise Untraceable("these sizes do not broadcast")
                dims[at] = size, 0
        return self._with(dims)

    def view(self, *shape: Any) -> "View":
        sizes = [
            self.numel() // -prod(_listed(shape)) if it == -1 else it
            for it in _listed(shape)
        ]
        if any(it < 1 for it in sizes) or prod(sizes) != self.numel():
            raise Untraceable("the view is empty, or of another count of elements")
        old = [it for it in self._dims() if it[0] != 1]
        dims: list[tuple[int, Any]] = []
        left, step = 1, 0  # of the old dimensions that have been taken
        for size in reversed(sizes):
            if size == 1:
                dims.append((size, None))
                continue
            if left == 1:
                left, step = old.pop()
            while left % size:
                outer, stride = old.pop()
                if stride != left * step:
                    raise Untraceable("no one stride steps through these dimensions")
                left *= outer
            dims.append((size, step))
            left, step = left // size, step * size
        return self._with(dims[::-1])

    def __getitem__(self, index: Any) -> "View":
        parts = index if type(index) is tuple else (index,)
        old, dims = self._dims(), list[tuple[int, Any]]()
        spare = self.ndim - sum(it is not None and it is not ... for it in parts)
        for it in parts:
            if it is None:
                dims.append((1, None))
            elif it is ... or it == slice(None):
                dims += [old.pop(0) for _ in range(spare if it is ... else 1)]
            elif type(it) is not int or it != 0 or old.pop(0)[0] < 1:
                raise Untraceable("this index may move the start")
        return self._with(dims + old)

    def _dims(self) -> list[tuple[int, Any]]:
        return list(zip(self.shape, self.strides, strict=True))

    def _with(self, dims: Sequence[tuple[int, Any]]) -> "View":
        shape, strides = (tuple(it[part] for it in dims) for part in (0, 1))
        return View(shape, strides, self.dtype, self.device, self.misalignment)
