"""Finds the choice for a call without running it."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ..signature import Tensors
from .dispatcher import Call, Dispatcher
from .steering import intercepted
from .variants import Explanation


class _Seen(Exception):
    pass


def call_of(
    function: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Dispatcher, Call]:
    """What a public function would dispatch. The tensors may be on any device."""

    def stop(operation: Dispatcher, tensors: Tensors, options: Any) -> NoReturn:
        raise _Seen(operation, operation.inspect(tensors, options))

    try:
        with intercepted(stop):
            function(*args, **kwargs)
    except _Seen as seen:
        return seen.args[0], seen.args[1]
    raise AssertionError(f"{function.__name__} dispatched nothing")


def explain_call(
    functions: Mapping[str, Callable[..., Any]], name: str, args: Any, kwargs: Any
) -> Explanation:
    if name not in functions:
        raise ValueError(
            f"no operation {name!r}; this package has {', '.join(functions)}"
        )
    operation, call = call_of(functions[name], *args, **kwargs)
    return operation.explain(call)
