"""Time work on a GPU with its own events, from a cold cache. The tuner, `opspec bench` and the benchmark all use it."""

import ctypes
import statistics
import struct
import time
from collections.abc import Callable
from typing import Any

from opspec.runtime.gpu import driver, modules
from opspec.runtime.gpu.device import Device
from opspec.runtime.gpu.packet import LoadedKernel, Packet
from opspec.templates import ROOT

_FLUSHED_BYTES = 256 * 2**20  # several times any L2
_FLUSH_THREADS = 256
_MOST_RUNS, _FEWEST_RUNS = 25, 3
_PATIENCE = 0.15  # seconds, for all the runs of one piece of work
_LONGEST_WAIT = 0.004  # seconds; work that keeps the host longer than this probably synchronises
_CYCLES_PER_SECOND = 3e9  # more than any GPU's, so that a wait outlasts the host's queueing

Work = Callable[[], object]


def _microseconds(start: Any, end: Any) -> float:
    milliseconds = ctypes.c_float()
    driver.call_raw(
        "cuEventElapsedTime", ctypes.byref(milliseconds), ctypes.c_void_p(int(start)), ctypes.c_void_p(int(end))
    )
    return 1000 * milliseconds.value


class Clock:
    """The GPU waits while the host queues the work, so the host's time counts only if the work synchronises.

    The work must queue on the default stream. So must `before`, which precedes each run and is not timed.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._flushed = device.allocate(_FLUSHED_BYTES)
        self._ptx = (ROOT / "limits" / "clock.ptx.j2").read_text()

    def time(self, work: Work, before: Work = lambda: None) -> float:
        """The median microseconds of `work`."""
        return statistics.median(self.samples(work, before))

    def samples(self, work: Work, before: Work = lambda: None, most: int = _MOST_RUNS) -> list[float]:
        """The microseconds of each of up to `most` runs, after two that are not counted."""
        with self.device.current():
            self._rehearse(work, before)  # which may compile
            queueing, whole = self._rehearse(work, before)
            runs = max(_FEWEST_RUNS, min(most, int(_PATIENCE / (whole + 2 * queueing))))
            wait = self._launch("opspec_wait", 1, 1, int(min(queueing, _LONGEST_WAIT) * _CYCLES_PER_SECOND))
            blocks = _FLUSHED_BYTES // (16 * _FLUSH_THREADS)
            flush = self._launch("opspec_flush", blocks, _FLUSH_THREADS, self._flushed.address)
            return self._times(work, (before, wait, flush), runs)

    def _launch(self, symbol: str, blocks: int, threads: int, parameter: int) -> Packet:
        kernel = LoadedKernel(self.device, symbol, modules.load(self.device, self._ptx, symbol))
        return Packet.filled(kernel, (blocks, 1, 1), (threads, 1, 1), 0, [struct.pack("=Q", parameter)], 0)

    def _rehearse(self, work: Work, before: Work) -> tuple[float, float]:
        """The seconds until the host has queued the work, and until the GPU has done it."""
        before()
        self.device.synchronize(0)
        started = time.perf_counter()
        work()
        queued = time.perf_counter()
        self.device.synchronize(0)
        return queued - started, time.perf_counter() - started

    def _times(self, work: Work, preparations: tuple[Work, ...], runs: int) -> list[float]:
        events = [[driver.call("cuEventCreate", 0) for _ in range(2)] for _ in range(runs)]
        try:
            for start, end in events:
                for prepare in preparations:
                    prepare()
                driver.call("cuEventRecord", start, 0)
                work()
                driver.call("cuEventRecord", end, 0)
            self.device.synchronize(0)
            return [_microseconds(start, end) for start, end in events]
        finally:
            for pair in events:
                for event in pair:
                    driver.bindings().cuEventDestroy(event)
