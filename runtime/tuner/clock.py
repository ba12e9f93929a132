"""Time work on a GPU with its own events, from a cold cache."""

import ctypes
import statistics
from collections.abc import Callable
from typing import Any

from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device

_FLUSHED_BYTES = 256 * 2**20  # several times any L2, and long enough to write that the host gets ahead of the GPU
_MOST_RUNS, _FEWEST_RUNS = 15, 3
_PATIENCE = 20_000  # microseconds


def _microseconds(start: Any, end: Any) -> float:
    milliseconds = ctypes.c_float()
    driver.call_raw(
        "cuEventElapsedTime", ctypes.byref(milliseconds), ctypes.c_void_p(int(start)), ctypes.c_void_p(int(end))
    )
    return 1000 * milliseconds.value


class Clock:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._flushed = device.allocate(_FLUSHED_BYTES)

    def time(self, work: Callable[[], object], before: Callable[[], object] = lambda: None, launches: int = 1) -> float:
        """The median microseconds of `work`, which queues on the default stream, as does the untimed `before`."""
        with self.device.current():
            (first,) = self._times(work, before, launches, 1)
            runs = max(_FEWEST_RUNS, min(_MOST_RUNS, int(_PATIENCE / max(first, 1))))
            return statistics.median(self._times(work, before, launches, runs))

    def _times(self, work: Callable[[], object], before: Callable[[], object], launches: int, runs: int) -> list[float]:
        events = [[driver.call("cuEventCreate", 0) for _ in range(2)] for _ in range(runs)]
        try:
            for start, end in events:
                before()
                for _ in range(2 + launches // 4):
                    self.device.fill(self._flushed.address, _FLUSHED_BYTES, b"\0", 0)
                driver.call("cuEventRecord", start, 0)
                work()
                driver.call("cuEventRecord", end, 0)
            self.device.synchronize(0)
            return [_microseconds(start, end) for start, end in events]
        finally:
            for pair in events:
                for event in pair:
                    driver.bindings().cuEventDestroy(event)
