"""Clocks, and the GPU's own limits."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(256 * 2**20, dtype=torch.uint8, device="cuda")


def device_time(function: Callable[[], object], repeats: int = 25, seconds: float = 0.15) -> float:
    """The median microseconds between device events around one call, from a cold cache.

    The GPU is kept busy while the host queues the call, so host time counts only if the function synchronises.
    """
    function()
    torch.cuda.synchronize()
    started = time.perf_counter()
    function()
    queueing = time.perf_counter() - started
    torch.cuda.synchronize()
    whole = time.perf_counter() - started
    count = max(3, min(repeats, int(seconds / (whole + 2 * queueing))))
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        torch.cuda._sleep(int(min(queueing, 0.004) * 3e9))
        _larger_than_l2().zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)


def device_times(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """`device_time` for each function. Those near the best take three turns, so that drift touches them alike."""
    samples = {name: [device_time(function)] for name, function in functions.items()}
    close = [name for name, (time,) in samples.items() if time < min(2 * min(samples.values())[0], 1000)]
    for name in 2 * close:
        samples[name].append(device_time(functions[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_memory(function: Callable[[], object]) -> int:
    """The most bytes that a call holds on the device at once: its outputs and its scratch."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def host_times(
    functions: Mapping[str, Callable[[], object]], calls: int = 200, rounds: int = 40, seconds: float = 0.2
) -> dict[str, float]:
    """The median microseconds that a call keeps the host. The functions take turns, so that drift touches all alike."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            if sum(samples[name]) * calls > seconds * 1e6:
                continue
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                function()
            samples[name].append((time.perf_counter() - started) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def wall_times(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """As `host_times`, for work that takes milliseconds."""
    return host_times(functions, calls=1, rounds=7, seconds=1.0)


@functools.cache
def limits() -> dict[str, float]:
    """Per microsecond: the bytes read plus written by a copy, the operations of a bf16 matmul, and the f32 peak."""
    source = torch.randint(0, 256, (2**30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    gpu = torch.cuda.get_device_properties(0)
    lanes = 64 if (gpu.major, gpu.minor) in ((7, 5), (8, 0)) else 128
    return {
        "copy": 2 * source.numel() / device_time(lambda: target.copy_(source)),
        "tensor": 2 * 8192**3 / device_time(lambda: matrix @ matrix.T, repeats=7),
        "f32": 2 * lanes * gpu.multi_processor_count * gpu.clock_rate / 1000,  # a fused multiply-add counts as two
    }
