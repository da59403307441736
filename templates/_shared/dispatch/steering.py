"""Lets tests and tools choose the variant of a call, or take over its execution."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from ..launch.gpu import Gpu


@dataclass(frozen=True)
class Steering:
    """`forced` maps operations to variants.

    `intercept(dispatcher, tensors, options)` is called in place of dispatch, and returns
    the results. `backend(plan, device)` replaces the launcher, for plans made as if on
    `gpu`; those are not cached.
    """

    forced: Mapping[str, str] = field(default_factory=dict)
    intercept: Callable[..., Any] | None = None
    backend: Callable[..., Any] | None = None
    gpu: Gpu | None = None


STEERING: ContextVar[Steering | None] = ContextVar("steering", default=None)


@contextlib.contextmanager
def steered(steering: Steering | None) -> Iterator[None]:
    token = STEERING.set(steering)
    try:
        yield
    finally:
        STEERING.reset(token)


def force(operation: str, variant: str) -> contextlib.AbstractContextManager[None]:
    """Within this block, run `operation` on `variant`. Its guards must still hold."""
    current = STEERING.get() or Steering()
    return steered(replace(current, forced={**current.forced, operation: variant}))


def intercepted(
    intercept: Callable[..., Any],
) -> contextlib.AbstractContextManager[None]:
    return steered(replace(STEERING.get() or Steering(), intercept=intercept))
