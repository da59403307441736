"""Gluon's functions. What is asynchronous is put off until it is waited for, so that a missing wait gives NaN."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import triton.language as tl

from kernfit.harness.gluon.atomics import add_atomically
from kernfit.harness.gluon.ordering import Clock, Copies
from kernfit.harness.gluon.shared import Barrier, Shared, number
from kernfit.harness.gluon.turns import ScheduleFault, Turns
from kernfit.templates._shared.private_triton import Method, wrap


@dataclass
class _Program:
    turns: Turns = field(default_factory=Turns)
    barriers: dict[int, Barrier] = field(default_factory=dict)
    copies: Copies = field(default_factory=Copies)


@dataclass
class _Product:
    result: Any  # NaN until it is done


@dataclass(frozen=True)
class _Descriptor:
    base: Any
    shape: Sequence[Any]
    strides: Sequence[Any]
    block_shape: Sequence[Any]
    layout: Any = None

    @property
    def block_type(self) -> Any:
        return tl.block_type(
            self.base.dtype.element_ty, [*map(number, self.block_shape)]
        )

    def cells(self, start: Sequence[Any]) -> tuple[Any, Any]:
        """A block's pointers, and which lie inside."""
        pointers, mask, sizes = self.base, True, [*map(number, self.block_shape)]
        for dim, size in enumerate(sizes):
            alone = [size if it == dim else 1 for it in range(len(sizes))]
            index = tl.reshape(
                tl.cast(start[dim], tl.int64) + tl.arange(0, size), alone
            )
            pointers += index * self.strides[dim]
            mask = (index >= 0) & (index < self.shape[dim]) & mask
        return pointers, mask


class Model:
    """Its methods are named `module_function`."""

    def __init__(self) -> None:
        self._running: _Program | None = None
        wrap("set program", self._next_program)
        wrap("launch", self._launch)

    def _next_program(self, original: Method, *args: Any) -> None:
        self._end_program()
        original(*args)

    def _launch(self, original: Method, *args: Any, **keywords: Any) -> None:
        self._running = None  # which a fault has left
        original(*args, **keywords)
        self._end_program()

    def _end_program(self) -> None:
        ended, self._running = self._running, None
        if ended and ended.barriers:
            raise ScheduleFault("a program ends before mbarrier.invalidate")

    @property
    def _program(self) -> _Program:
        self._running = self._running or _Program()
        return self._running

    def _barrier(self, shared: Shared) -> Barrier:
        if shared.address not in self._program.barriers:
            raise ScheduleFault("a barrier is used before its init, or once invalid")
        return self._program.barriers[shared.address]

    def _arrive(self, barrier: Shared, count: int, expected_bytes: int = 0) -> None:
        known = self._program.turns.current.known
        self._barrier(barrier).arrive(known, count, expected_bytes)

    def _note_copy(self, to: Shared, barrier: Shared) -> None:
        phase = self._barrier(barrier).phases + 1
        self._program.copies.note(to.data, barrier.address, phase)

    def _check_read(self, data: Any) -> None:
        own = self._program.turns.current
        self._program.copies.check(data, own.name, own.known)

    def gl_allocate_shared_memory(self, dtype: Any, shape: Any, _: Any) -> Shared:
        return Shared.allocated(dtype, shape, self._check_read)

    def gl_arange(self, start: Any, end: Any, layout: Any = None) -> Any:
        return tl.arange(start, end)

    def gl_full(self, shape: Any, value: Any, dtype: Any, layout: Any = None) -> Any:
        return tl.full(shape, value, dtype)

    def gl_zeros(self, shape: Any, dtype: Any, layout: Any = None) -> Any:
        return tl.full(shape, 0, dtype)

    def gl_convert_layout(self, tile: Any, *_: Any, **__: Any) -> Any:
        return tile

    def gl_barrier(self) -> None:
        """A partition's threads move as one here."""

    def gl_warp_specialize(self, partitions: Any, *_: Any, **__: Any) -> None:
        self._program.turns.run(partitions)

    def mbarrier_init(self, barrier: Shared, count: Any) -> None:
        self._program.barriers[barrier.address] = Barrier(number(count))

    def mbarrier_invalidate(self, barrier: Shared) -> None:
        if self._barrier(barrier).copies:
            raise ScheduleFault("a barrier is invalidated before its copies land")
        del self._program.barriers[barrier.address]

    def mbarrier_expect(self, barrier: Shared, size: Any, pred: Any = True) -> None:
        if pred:
            self._arrive(barrier, 1, number(size))

    def mbarrier_arrive(
        self, barrier: Shared, count: Any = 1, pred: Any = True
    ) -> None:
        if pred:
            self._arrive(barrier, number(count))
            self._program.turns.pause()  # so that what was freed too early is taken

    def mbarrier_wait(self, barrier: Shared, phase: Any, pred: Any = True) -> None:
        if not pred:
            return
        it = self._barrier(barrier)
        if not it.has_ended(number(phase)):
            self._program.turns.pause(functools.partial(it.has_ended, number(phase)))
        self._program.turns.current.known |= it.known | Clock(
            {barrier.address: it.phases}
        )

    def tma_async_load(
        self,
        rows: _Descriptor,
        start: Any,
        barrier: Shared,
        to: Shared,
        pred: Any = True,
    ) -> None:
        def copy() -> int:
            pointers, mask = rows.cells(start)
            to.store(tl.load(pointers, mask=mask, other=0))
            return int(to.data.nbytes)

        if pred:
            to.spoil()
            self._note_copy(to, barrier)
            self._barrier(barrier).copies.append(copy)

    def cpasync_async_load(self, to: Shared, pointers: Any, mask: Any = None) -> None:
        other = None if mask is None else 0
        to.spoil()
        own = self._program.turns.current
        own.targets.append(to)
        own.copies.append(lambda: to.store(tl.load(pointers, mask=mask, other=other)))

    def cpasync_mbarrier_arrive(self, barrier: Shared, increment_count: Any) -> None:
        """Each thread of a warp group arrives, once its copies have landed."""
        if increment_count:
            raise ScheduleFault("increment_count=True is not modelled")
        own = self._program.turns.current
        started, own.copies = own.copies, deque()
        while own.targets:
            self._note_copy(own.targets.pop(), barrier)

        def land() -> int:
            _finish(started, 0)
            return 1

        self._barrier(barrier).copies.append(land)
        self._arrive(barrier, 128, 1)

    def cpasync_commit_group(self) -> None:
        own = self._program.turns.current
        started, own.copies, own.targets = own.copies, deque(), []
        own.groups.append(lambda: _finish(started, 0))

    def cpasync_wait_group(self, num_outstanding: Any) -> None:
        _finish(self._program.turns.current.groups, num_outstanding)

    def tma_async_store(self, rows: _Descriptor, start: Any, source: Shared) -> None:
        pointers, mask = rows.cells(start)
        stores = self._program.turns.current.stores
        stores.append(lambda: tl.store(pointers, source.load(), mask=mask))

    def tma_async_atomic_add(
        self, rows: _Descriptor, start: Any, source: Shared
    ) -> None:
        pointers, mask = rows.cells(start)
        stores = self._program.turns.current.stores
        stores.append(lambda: add_atomically(pointers, source.load(), mask))

    def tma_store_wait(self, pendings: Any) -> None:
        _finish(self._program.turns.current.stores, pendings)

    def hopper_fence_async_shared(self) -> None:
        """All memory is coherent here."""

    def hopper_mma_v2(self, a: Any, b: Any, total: Any) -> Any:
        return tl.dot(a, b, total, out_dtype=total.dtype)

    def hopper_warpgroup_mma(
        self, a: Any, b: Shared, total: Any, use_acc: Any = True, is_async: Any = False
    ) -> Any:
        start = total.result if isinstance(total, _Product) else total
        product = _Product(tl.full(start.shape, float("nan"), start.dtype))

        def multiply() -> None:
            left = a.load() if isinstance(a, Shared) else a
            added = getattr(total, "result", total) if use_acc else None
            product.result = tl.dot(left, b.load(), added, out_dtype=start.dtype)

        self._program.turns.current.products.append(multiply)
        return product if is_async else self.hopper_warpgroup_mma_wait(0, [product])

    def hopper_warpgroup_mma_wait(self, num_outstanding: Any, deps: Any) -> Any:
        _finish(self._program.turns.current.products, num_outstanding)
        results = tuple(it.result for it in deps)
        return results if len(results) > 1 else results[0]


def _finish(started: Any, left: Any) -> None:
    while len(started) > number(left):
        started.popleft()()


def _layout(*_: Any, **__: Any) -> None:
    """No value depends on one."""


_model = functools.cache(Model)


@functools.cache
def fill(gluon: ModuleType) -> None:
    """`gluon` is that module of a package."""
    for name in vars(Model):
        module, _, function = name.partition("_")
        if module:
            setattr(getattr(gluon, module), function, getattr(_model(), name))
    gluon.smem.reinterpret = Shared.reinterpret
    gluon.tma.make_tensor_descriptor = _Descriptor
    gluon.mbarrier.MBarrierLayout = _layout
    vars(gluon.gl)["__getattr__"] = _of_triton


def _of_triton(name: str) -> Callable[..., Any]:
    """Gluon's other functions are Triton's."""
    return _layout if name.endswith("Layout") else getattr(tl, name)
