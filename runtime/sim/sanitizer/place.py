"""The bytes that one instruction touches in one region."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.findings import Kind
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.clocks import Clocks
from opspec.runtime.sim.sanitizer.region import Region


class Place:
    """An access of `size` bytes by each of some threads, between the addresses `low` and `high`.

    `index` counts in units of `size` through the region's data. Values have the dtype `RAW[size]`.
    """

    __slots__ = ("clocks", "high", "index", "low", "region", "site", "size", "threads")

    def __init__(
        self, region: Region, threads: Cohort, site: Instruction, index: np.ndarray, size: int, low: int, high: int
    ) -> None:
        self.region, self.threads, self.site, self.index, self.size = region, threads, site, index, size
        self.low, self.high, self.clocks = low, high, threads.wave.state(Clocks)

    @property
    def slots(self) -> np.ndarray:
        """In shared memory, the block that each thread reaches into."""
        return self.index * self.size // self.region.stride if self.clocks.clustered else self.threads.slot

    @property
    def floor(self) -> int:
        """The least stamp that could be unordered with this access."""
        return self.clocks.settled if self.region.owner == "block" else self.clocks.history.floor

    def peek(self) -> np.ndarray:
        """Read without any check or record."""
        return self.region.cells[self.size].take(self.index)

    def poke(self, values: np.ndarray) -> None:
        self.region.cells[self.size].put(self.index, values)

    def describe(self, position: int, byte: int = 0) -> str:
        region = self.region
        return region.describe(
            int(self.index[position]) * self.size % region.stride + byte - region.start + region.origin
        )

    def report(self, position: int, kind: Kind, message: str, other: Instruction | None = None) -> None:
        """Raise a fault, unless it is waived here or at the other access."""
        self.threads.wave.launch.findings.report(self.threads.fault(position, kind, message), self.site, other)
