"""Time several implementations beside each other. Device times and the GPU's limits are those of `opspec bench`."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from opspec.runtime.gpu import device
from opspec.runtime.tuner.clock import Clock
from opspec.testing.limits import measure_limits

HOST_CALLS = 200  # of an op, in one sample of its host time


@functools.cache
def clock() -> Clock:
    return Clock(device.get(torch.cuda.current_device()))


def limits() -> dict[str, float]:
    return dataclasses.asdict(measure_limits(clock().device))


def least_time(function: Callable[[], object]) -> float:
    """For choosing among a kernel's configurations. Unlike a median, it holds while other processes use the GPU."""
    return min(clock().samples(function, most=10))


def device_times(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median microseconds of each function. Those near the best take three turns, so drift touches them alike."""
    samples = {name: [clock().time(function)] for name, function in functions.items()}
    close = [name for name, (time,) in samples.items() if time < min(2 * min(samples.values())[0], 1000)]
    for name in 2 * close:
        samples[name].append(clock().time(functions[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_memory(function: Callable[[], object]) -> int:
    """The most bytes that a call holds on the device at once: its outputs and its scratch."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def host_times(
    functions: Mapping[str, Callable[[], object]], calls: int = HOST_CALLS, rounds: int = 40, seconds: float = 0.2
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
