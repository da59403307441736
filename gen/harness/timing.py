"""GPU time of a call, with a cold cache and without host time."""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

REPEATS = 7


class Timing(NamedTuple):
    microseconds: float
    noise: float  # the spread of the middle half of the repeats


@functools.cache
def _evictor() -> torch.Tensor:
    size = torch.cuda.get_device_properties().L2_cache_size
    return torch.zeros(max(size, 2**23) // 2, device="cuda")  # twice the cache


def _replays(run: Callable[[], object], calls: int) -> list[float]:
    """Microseconds a call, with the cache evicted by reading before each."""
    evictor, graph = _evictor(), torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    if stream == torch.cuda.default_stream():
        stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for _ in range(calls):
                evictor.sum()
                run()
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return sorted(
        a.elapsed_time(b) * 1e3 / calls
        for a, b in zip(events, events[1:], strict=False)
    )


@functools.cache
def _eviction_time(calls: int) -> float:
    _replays(lambda: None, 50)  # wakes the clocks
    return statistics.median(_replays(lambda: None, calls))


def time_call(run: Callable[[], object], calls: int = 5) -> Timing:
    """`run` must be warm, and fit for a CUDA graph."""
    eviction = _eviction_time(calls)
    times = _replays(run, calls)
    return Timing(max(statistics.median(times) - eviction, 0.1), times[-2] - times[1])


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written a microsecond by a large copy: what sets a memory floor."""
    source = torch.randn(2**26, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_call(lambda: target.copy_(source)).microseconds


def time_eager(run: Callable[..., object], /, *args: object, **kwargs: object) -> float:
    """Microseconds a call, gaps between kernels included, for what no graph can hold."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run(*args, **kwargs)
    start.record()
    for _ in range(3):
        run(*args, **kwargs)
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop) * 1e3 / 3)
