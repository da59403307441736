"""Every private name of torch that kernfit uses.

Each call pays for the first eight, so they are bound here and not wrapped.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# A build of torch without CUDA lacks these two.
current_device: Callable[[], int] = getattr(
    torch._C, "_cuda_getDevice", torch.cuda.current_device
)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", _public_stream
)
# Takes a shape, strides and a dtype, for the current GPU, in half of `torch.empty`'s time.
empty_on_gpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
outside_modes = torch._C._DisableTorchDispatch
jit_tracing: Callable[[], bool] = torch._C._is_tracing
transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
increment_versions: Callable[[Iterable[torch.Tensor]], None] = (
    torch._C._increment_version
)
# Negative outside `forward_ad.dual_level`.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")


def tensor_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A check, in C++, that other tensors differ from these in their addresses alone."""
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def plain_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less the Python that serves `torch.func`'s tensors."""
    return super(torch.autograd.Function, function).apply


def wraps(tensor: object) -> bool:
    """Whether a subclass handles its operations, so that its address may mean nothing."""
    python = torch._C.DispatchKey.Python
    return isinstance(tensor, torch.Tensor) and torch._C._dispatch_keys(tensor).has(
        python
    )


def lazily_negated(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._neg_view()


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module would run hooks, its own or global ones."""
    return any(_hook_tables(module))


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [it for table in _hook_tables(module) for it in table.values()]


def _hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
    )


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    """Assert without synchronizing with the GPU."""
    torch._assert_async(holds, message)


def size_from_data(least: int) -> Any:
    """For a custom op's fake: a size that only running it tells.

    The public `new_dynamic_size` breaks the graph unless `fullgraph` is set.
    """
    shapes = torch.library.get_ctx()._shape_env
    return torch._library.fake_impl.allocate_size(shapes, least)
